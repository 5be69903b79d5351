"""No public name or parameter is missing from its docstring or from docs/api.md."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import slimbayes as sb

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "api_reference.py"))
PUBLIC = [
    pytest.param(heading, name, item, id=f"{heading}: {name}")
    for heading, items in TOOL["collect_sections"]().items()
    for name, item in items.items()
]


def find_undocumented_parameters(item, text):
    """Return the parameters that have no entry in a section and do not appear in backticks."""
    section_names = ", ".join(re.findall(r"^([\w*, ]+?)(?: :.*)?\n {4}", text, re.MULTILINE))
    named = set(re.findall(r"\w+", " ".join([section_names, *re.findall(r"`+([^`]+)`", text)])))
    named |= set(re.findall(r"\bX\b", text))
    return [
        parameter.name
        for parameter in TOOL["get_call_parameters"](item)
        if parameter.name not in named
    ]


def test_undocumented_parameter_is_detected():
    text = "The level of `b`.\n\nParameters\n----------\na, c : int\n    Sizes."
    assert find_undocumented_parameters(lambda a, b, c, level: None, text) == ["level"]


def test_every_export_is_listed():
    listed = {name.split(".")[0] for items in TOOL["collect_sections"]().values() for name in items}
    assert set(sb.__all__) <= listed


@pytest.mark.parametrize(("heading", "name", "item"), PUBLIC)
def test_public_item_is_documented(heading, name, item):
    assert inspect.getdoc(item)
    assert find_undocumented_parameters(item, inspect.getdoc(item)) == []
    section = (
        TOOL["PAGE"].read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )
    title = next(TOOL["render_entry"](name, item))
    assert title in section, "docs/api.md is out of date: run python tools/api_reference.py"
    assert find_undocumented_parameters(item, section.split(title)[1].split("\n### ")[0]) == []
