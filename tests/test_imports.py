"""The slow imports that a plain fit must not trigger, and the mechanism that defers them."""

import gc
import subprocess
import sys

import pytest

import slimbayes as sb
from slimbayes.imports import defer_import, pause_garbage_collection

UNUSED_BY_ANY_FIT = {
    "chardet",
    "clevercsv",
    "h5py",
    "matplotlib",
    "networkx",
    "scipy.stats",
    "sklearn.metrics",
    "slimbayes.hybrid",
}
UNUSED_BY_DAG = {*UNUSED_BY_ANY_FIT, "scipy.optimize", "slimbayes.factors.sampler", "slimbayes.gp"}
UNUSED_BY_FACTORS = {*UNUSED_BY_ANY_FIT, "slimbayes.dag.sampler"}
PRINT_MODULES_AT_EXIT = "import atexit, sys; atexit.register(lambda: print('', *sys.modules))"


def list_imported_modules(code, *arguments):
    command = [sys.executable, "-c", f"{PRINT_MODULES_AT_EXIT}\n{code}", *map(str, arguments)]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


@pytest.fixture
def table_path(tmp_path):
    sb.simulate.dag(4, 100, random_state=0).data.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.mark.parametrize(
    ("command", "unexpected"), [("dag", UNUSED_BY_DAG), ("factors", UNUSED_BY_FACTORS)]
)
def test_command_imports_no_unused_heavy_module(table_path, command, unexpected):
    code = "from slimbayes.cli import main; main()"
    options = "--seed", 0, "--chains", 2, "--draws", 20, "--n-jobs", 1
    modules = list_imported_modules(code, command, table_path, *options)
    assert f"slimbayes.{command}.sampler" in modules
    assert sorted(modules & unexpected) == []


def test_library_fit_defers_heavy_modules_until_scikit_learn_needs_one(table_path):
    code = f"""
import pandas as pd, slimbayes as sb
sb.DAG(chains=1, draws=20, random_state=0).fit(pd.read_csv(sys.argv[1])).edges()
assert "sklearn.base" in sys.modules
assert not (unexpected := set(sys.modules) & {UNUSED_BY_DAG}), unexpected

from sklearn.base import BaseEstimator
from sklearn.impute import SimpleImputer
assert issubclass(sb.DAG, BaseEstimator)
assert SimpleImputer(strategy="most_frequent").fit([[1], [2], [2]]).statistics_[0] == 2
"""
    assert "scipy.stats" in list_imported_modules(code, table_path)


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    (tmp_path / "deferred_module.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "deferred_module"
    sys.modules.pop("deferred_module", None)


def test_deferred_module_is_executed_at_the_first_attribute_access(module_name):
    with defer_import(module_name):
        proxy = __import__(module_name)
    assert module_name not in sys.modules
    assert proxy.VALUE == sys.modules[module_name].VALUE == 1


def test_from_import_inside_the_block_leaves_the_real_module(module_name):
    with defer_import(module_name):
        from deferred_module import VALUE
    assert VALUE == vars(sys.modules[module_name])["VALUE"] == 1


def test_imported_module_is_not_replaced(module_name):
    module = __import__(module_name)
    with defer_import(module_name):
        assert sys.modules[module_name] is module
    assert sys.modules[module_name] is module


def test_garbage_collector_state_is_restored():
    with pause_garbage_collection():
        with pause_garbage_collection():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
