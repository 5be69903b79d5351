"""Every example in the manual runs, in a temporary directory where `data` holds the data sets."""

import re
import shlex
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from slimbayes.cli import run
from slimbayes.mcmc.driver import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:uv run )?slimbayes (.*)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")


def iter_examples(page):
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield "python", text
        else:
            yield from (("command", line) for line in COMMAND.findall(text.replace("\\\n", "")))


def create_short_settings(seed, chains, draws, *others):
    return Settings(seed, min(chains, 2), min(draws or 30, 30), *others)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(iter_examples(p))], ids=lambda page: page.name
)
def test_examples_run(page, request, tmp_path, monkeypatch):
    if any("data/" in text for _, text in iter_examples(page)):
        (tmp_path / "data").symlink_to(request.getfixturevalue("shared_data"))
    if page.name != "README.md":
        monkeypatch.setattr("slimbayes.base.Settings", create_short_settings)
    if page.name in ("blood.md", "commands.md", "ecoli.md"):  # Other pages draw the same figures.
        request.getfixturevalue("empty_figures")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kind, text in iter_examples(page):
            if kind == "python":
                exec(compile(text, page.name, "exec"), namespace)
            else:
                arguments = shlex.split(re.split(r" [|>] ", text)[0], comments=True)
                assert run(arguments) == 0, f"slimbayes {text}"
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = LINK.findall(page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
