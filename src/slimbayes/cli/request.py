"""The parsed arguments of one command."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

Options = TypeVar("Options")


@dataclass(frozen=True)
class Request:
    """The positional file, if the command takes one, and its groups of flags from `options`."""

    file: Path | None
    option_groups: tuple[Any, ...]
    more_files: tuple[Path, ...] = ()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Request:
        """Collect the `locals()` of a command."""
        file = next((value for value in arguments.values() if isinstance(value, Path)), None)
        groups = tuple(filter(is_dataclass, arguments.values()))
        return cls(file, groups, arguments.get("more_files", ()))

    def replace_options(self, *groups: Any) -> Request:
        """Return a copy in which `groups` replace those of the same types."""
        by_type = {type(group): group for group in (*self.option_groups, *groups)}
        return replace(self, option_groups=tuple(by_type.values()))

    def get_options(self, group_type: type[Options]) -> Options:
        """Return the flags of `group_type`; its defaults if the command lacks them."""
        groups = (group for group in self.option_groups if isinstance(group, group_type))
        return next(groups, None) or group_type()

    def iter_given_flags(self, *excluded_types: type) -> Iterator[tuple[Field[Any], Any]]:
        """Yield the field and value of each flag that differs from its default."""
        for group in self.option_groups:
            if not isinstance(group, excluded_types):
                for field in fields(group):
                    if (value := getattr(group, field.name)) != field.default:
                        yield field, value
