"""Conversion of a request to the library's inputs: a table, per-row arguments and options."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

import pandas as pd

from slimbayes.cli import options as flags
from slimbayes.cli.request import Request
from slimbayes.data.column_types import COLUMN_TYPES, collect_column_types
from slimbayes.data.frames import as_table
from slimbayes.data.labels import (
    as_index,
    create_row_numbers,
    format_label,
    locate_labels,
    normalize_names,
)
from slimbayes.data.limits import Kind
from slimbayes.io import side_files
from slimbayes.io.readers import Reader

_READER_OPTIONS = ("transpose", "ignore", "sheet", "layer", "header", "decimal", "encoding")
_TYPE_PAIR = re.compile(r"(.+?)=\s*(\w+)\s*(?:,|$)")


def list_input_paths(request: Request) -> list[Path]:
    given = request.iter_given_flags(flags.OutputOptions)
    values = [request.file, *(_parse_flag(field, value) for field, value in given)]
    annotations = request.get_options(flags.AnnotationOptions)
    values += [*request.more_files, *annotations.annotations, *map(Path, annotations.associate)]
    values += map(Path, request.get_options(flags.TableOptions).column_types)
    values += map(Path, request.get_options(flags.CovariateOptions).covariates)
    return [value for value in values if isinstance(value, Path)]


def list_named_columns(request: Request, *, is_label: bool) -> list[str]:
    """Return the columns that flags name: those of labels, or those of numbers and dates."""
    names = [
        name
        for field, value in request.iter_given_flags()
        if field.metadata.get("is_label") == is_label
        for name in value
    ]
    if is_label:
        names += filter(None, [
            request.get_options(flags.InterventionOptions).interventions,
            request.get_options(flags.ColorOptions).color_by,
        ])  # fmt: skip
    else:
        names += request.get_options(flags.AnnotationOptions).associate
    return list(dict.fromkeys(names))


def read_frame(
    request: Request, path: Path, kind: Kind, seen_names: dict[Any, None] | None = None
) -> pd.DataFrame:
    table = request.get_options(flags.TableOptions)
    frame = Reader(
        path,
        **{name: getattr(table, name) for name in _READER_OPTIONS},
        labels=list_named_columns(request, is_label=True),
        obs=list_named_columns(request, is_label=False),
        kind=kind,
        seen_names=seen_names,
    ).read()
    if isinstance(frame.index, pd.RangeIndex):
        frame.index = create_row_numbers(len(frame))
    return frame


def list_nameable_columns(data: Any) -> pd.Index:
    """Return what a flag may name in a table, or in {view: table}."""
    frames = data.values() if isinstance(data, dict) else [data]
    return as_index(dict.fromkeys(name for frame in frames for name in as_table(frame).nameable))


def build_fit_arguments(request: Request, data: Any) -> dict[str, Any]:
    """Return the per-row arguments of `fit` that were given."""
    known = list_nameable_columns(data)
    arguments = {
        field.metadata["argument"]: _resolve_columns(known, value, format_flag(field.name))
        for field, value in request.iter_given_flags()
        if "argument" in field.metadata
    }
    if (interventions := _read_interventions(request, data)) is not None:
        arguments["interventions"] = interventions
    return arguments


def resolve_annotation_columns(request: Request, known: pd.Index) -> list[Any]:
    """Return the columns of --associate, followed by that of --color-by if it is another."""
    color_by = request.get_options(flags.ColorOptions).color_by
    associated = request.get_options(flags.AnnotationOptions).associate
    names = _resolve_columns(known, associated, "--associate")
    names += _resolve_columns(known, [] if color_by is None else [color_by], "--color-by")
    return list(dict.fromkeys(names))


def read_column_types(request: Request, data: Any) -> Any:
    """Return the `column_types` parameter that --column-types gives; None without the flag."""
    table = request.get_options(flags.TableOptions)
    pairs: list[tuple[str, str]] = []
    for value in table.column_types:
        if value.casefold() in COLUMN_TYPES:
            if len(table.column_types) > 1:
                raise ValueError(
                    f"--column-types {value} applies to all columns, so give it alone."
                )
            return value.casefold()
        if Path(value).exists():
            pairs += side_files.read_column_types(Path(value)).items()
        else:
            pairs += _parse_type_pairs(value)
    # A file of types may cover columns that this run ignores.
    ignored = {name.casefold() for name in table.ignore}
    pairs = [pair for pair in pairs if pair[0].casefold() not in ignored]
    known = [*(data if isinstance(data, dict) else ()), *list_nameable_columns(data)]
    names = normalize_names(known, [name for name, _ in pairs])
    return collect_column_types(names, [cell for _, cell in pairs], "--column-types") or None


def _parse_type_pairs(text: str) -> list[tuple[str, str]]:
    """Split ``a=binary,b=count``. A name may hold commas."""
    pairs = _TYPE_PAIR.findall(text)
    if _TYPE_PAIR.sub("", text) or not pairs:
        raise ValueError(
            f"--column-types {format_label(text)} is not a file, NAME=TYPE pairs or one of "
            f"{', '.join(COLUMN_TYPES)}."
        )
    return [(name.strip(), column_type) for name, column_type in pairs]


def read_flags(request: Request, names: Collection[str]) -> dict[str, Any]:
    """Return the given model and output flags among `names`, with their side files read."""
    excluded = flags.TableOptions, flags.SamplingOptions, flags.ComparisonOptions
    values = {}
    for field, value in request.iter_given_flags(*excluded):
        if field.name in names:
            value = _parse_flag(field, value)
            if isinstance(value, Path):
                value = getattr(side_files, field.metadata["reader"])(value)
            values[field.name] = value
    return values


def get_common_options(request: Request) -> dict[str, Any]:
    """Return the parameters that all estimators have."""
    table = request.get_options(flags.TableOptions)
    sampling = request.get_options(flags.SamplingOptions)
    if sampling.n_jobs == 0:
        raise ValueError("--n-jobs must be 1 or more, or -1 for every core.")
    return {
        "log": table.log if table.log_offset is None else table.log_offset,
        "random_state": sampling.seed,
        **{name: getattr(sampling, name) for name in ("chains", "draws", "n_jobs", "progress")},
    }


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_flag(field: Field[Any], value: Any) -> Any:
    if "reader" in field.metadata and isinstance(value, str):  # A number or a file.
        try:
            return float(value)
        except ValueError:
            return Path(value)
    if field.name == "temperature":
        try:
            return float(value)
        except ValueError:
            raise ValueError(f"--temperature must be auto or a number, not {value!r}.") from None
    if field.name == "order" and len(value) == 1:
        return [name.strip() for name in value[0].split(",")]
    return value


def _read_interventions(request: Request, frame: pd.DataFrame) -> Any:
    options = request.get_options(flags.InterventionOptions)
    if options.interventions is not None:
        if options.targets is not None:
            raise ValueError("Give either --targets or --interventions, not both.")
        return _resolve_columns(
            as_table(frame).nameable, [options.interventions], "--interventions"
        )[0]
    if options.targets is None:
        return None
    group_columns = request.get_options(flags.TableOptions).group
    if len(group_columns) != 1:
        raise ValueError("--targets needs one --group: the column that holds its groups.")
    return side_files.read_targets(options.targets, group_columns[0], frame.columns)


def _resolve_columns(known: pd.Index, names: Sequence[str], flag: str) -> list[Any]:
    columns = known[locate_labels(known, normalize_names(known, names), "column", flag)]
    if not columns.is_unique:
        repeated = format_label(columns[columns.duplicated()][0])
        raise ValueError(f"{flag} names the column {repeated} more than once.")
    return list(columns)
