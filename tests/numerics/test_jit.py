import importlib
import os
import shutil
import subprocess
import sys

import numba
import pytest

from slimbayes.numerics import jit, linking, refcounts

HEADER = "from slimbayes.numerics.jit import jit_kernel\n"


@pytest.mark.parametrize(
    ("statement", "callee"),
    [
        ("from slimbayes.other.callee import get_value", "get_value"),
        ("from slimbayes.other import (\n    callee,\n)", "callee.get_value"),
    ],
)
def test_changed_callee_in_another_package_recompiles_its_caller(tmp_path, statement, callee):
    package = tmp_path / "slimbayes"
    for name in ("numerics", "other"):
        (package / name).mkdir(parents=True)
    (package / "__init__.py").touch()
    for module in (jit, linking, refcounts):
        shutil.copy(module.__file__, package / "numerics")
    caller = f"{HEADER}{statement}\n@jit_kernel\ndef call():\n    return {callee}()\n"
    (package / "caller.py").write_text(caller)
    command = [sys.executable, "-B", "-c", "from slimbayes.caller import call; print(call())"]
    for value in (1, 2):
        source = f"{HEADER}@jit_kernel\ndef get_value():\n    return {value}\n"
        (package / "other" / "callee.py").write_text(source)
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        assert int(subprocess.check_output(command, env=environment)) == value


KERNEL_SOURCE = f"{HEADER}@jit_kernel\ndef add_one(value):\n    return value + 1\n"


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that imports a kernel afresh, with its cache in `tmp_path / "cache"`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_kernel.py").write_text(KERNEL_SOURCE)
    yield lambda: importlib.reload(importlib.import_module("cached_kernel")).add_one
    del sys.modules["cached_kernel"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_truncated_cache_file_is_recompiled_and_replaced(tmp_path, load_kernel, suffix, size):
    load_kernel()(1)
    [path] = (tmp_path / "cache").rglob(f"*.{suffix}")
    os.truncate(path, size)
    for expected_hits in (0, 1):
        kernel = load_kernel()
        assert kernel(1) == 2
        assert kernel.stats.cache_hits.total() == expected_hits


def test_cache_directory_that_becomes_unwritable_does_not_fail_the_call(tmp_path, load_kernel):
    kernel = load_kernel()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert kernel(1) == 2


def test_kernel_that_another_process_is_compiling_is_awaited_and_loaded(tmp_path, load_kernel):
    kernel = load_kernel()
    script = (
        "import time; from cached_kernel import add_one; from slimbayes.numerics import jit\n"
        "with add_one._cache.lock():\n"
        "    print(flush=True); time.sleep(0.3)\n"
        "    jit.needs_compilation = lambda kernel: False; add_one(1)"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        assert jit.needs_compilation(kernel)
        assert kernel(1) == 2
    assert kernel.stats.cache_hits.total() == 1
    assert not jit.needs_compilation(load_kernel())
