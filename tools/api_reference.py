"""Write docs/api.md from the docstrings: `python tools/api_reference.py`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import DocstringStyle, parse

import slimbayes as sb
from slimbayes.dag.reference import Agreement
from slimbayes.exceptions import Finding
from slimbayes.mcmc.diagnostics import Diagnostics

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API reference

`import slimbayes as sb` gives everything here but the result types. Matrices are DataFrames with
your labels and units; square ones are `[source, target]`. The models also have scikit-learn's
`get_params` and `set_params`. This page is made from the docstrings by `tools/api_reference.py`.
"""


def get_public_members(owner: type) -> dict[str, Any]:
    """Return the public methods and properties that this package defines for `owner`."""
    package_bases = [base for base in owner.__mro__ if base.__module__.startswith("slimbayes")]
    names = [
        name for base in package_bases for name in vars(base) if not name.startswith(("_", "set_"))
    ]
    found = {name: getattr(owner, name) for name in names}
    return {
        name: member
        for name, member in found.items()
        if isinstance(member, property) or inspect.isfunction(member)
    }


def collect_sections() -> dict[str, dict[str, Any]]:
    """Return every public object, by heading. Members shared by models are listed once."""
    dag, factors, hybrid = (get_public_members(model) for model in (sb.DAG, sb.Factors, sb.Hybrid))

    def select_shared(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        return {name: member for name, member in first.items() if second.get(name) is member}

    def select_remaining(members_by_name: dict[str, Any], *parts: dict[str, Any]) -> dict[str, Any]:
        return {
            n: member
            for n, member in members_by_name.items()
            if all(p.get(n) is not member for p in parts)
        }

    common = select_shared(dag, factors)
    exports = {name: getattr(sb, name) for name in sb.__all__}
    simulate = {f"simulate.{name}": getattr(sb.simulate, name) for name in sb.simulate.__all__}
    types = {kind.__name__: kind for kind in (Finding, Diagnostics, Agreement)}
    return {
        "DAG": {"DAG": sb.DAG} | select_remaining(dag, hybrid),
        "Factors": {"Factors": sb.Factors} | select_remaining(factors, hybrid),
        "Hybrid": {"Hybrid": sb.Hybrid} | select_remaining(hybrid, dag, factors),
        "Every model": common,
        "Networks: DAG and Hybrid": select_remaining(select_shared(dag, hybrid), common),
        "Factors: Factors and Hybrid": select_remaining(select_shared(factors, hybrid), common),
        "Functions": {
            name: member for name, member in exports.items() if inspect.isfunction(member)
        },
        "Simulated problems": simulate,
        "Result types and warnings": types
        | {n: member for n, member in exports.items() if "Warning" in n},
    }


def get_call_parameters(item: Any) -> list[inspect.Parameter]:
    """Return the parameters that a caller passes; none for result types and warnings."""
    if not (inspect.isfunction(item) or hasattr(item, "fit")):
        return []
    listed = inspect.signature(item).parameters.values()
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in listed
        if parameter.name != "self"
    ]


def render_entry(name: str, item: Any) -> Iterator[str]:
    is_callable = inspect.isfunction(item) or hasattr(item, "fit")
    call = f"\n\n`{name}{inspect.Signature(get_call_parameters(item))}`" if is_callable else ""
    yield f"### `{name}`{call}"
    text = parse(inspect.getdoc(item) or "", DocstringStyle.NUMPYDOC)
    yield from filter(None, [text.short_description, text.long_description])
    for section in ("param", "attribute"):
        rows = [field for field in text.params if field.args[0] == section]
        if rows and not (
            section == "attribute" and is_callable
        ):  # a model's attributes have their own entries
            head = f"| {'Parameter' if section == 'param' else 'Attribute'} | |\n|---|---|\n"
            yield head + "\n".join(
                _format_row(f"`{r.arg_name}`", r.type_name, r.description) for r in rows
            )
    for label, field in [("Returns", text.returns), *[("Raises", field) for field in text.raises]]:
        if field:
            yield f"{label} {': '.join(filter(None, [field.type_name, field.description]))}"
    if inspect.isclass(item) and not is_callable:
        rows = [
            _format_row(f"`{n}`", None, inspect.getdoc(field))
            for n, field in get_public_members(item).items()
        ]
        yield from ["| Member | |\n|---|---|\n" + "\n".join(rows)] * bool(rows)


def _format_row(name: str, kind: str | None, description: str | None) -> str:
    words = " ".join(filter(None, [kind and f"*{kind}.*", description])).replace("|", "\\|")
    return f"| {name.replace(', ', '`, `')} | {' '.join(words.split())} |"


def render_page() -> str:
    parts = [INTRODUCTION.strip()]
    for heading, items in collect_sections().items():
        parts.append(f"## {heading}")
        parts += [part for name, item in items.items() for part in render_entry(name, item)]
    return "\n\n".join(parts).replace("``", "`") + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
