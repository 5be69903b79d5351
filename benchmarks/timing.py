"""Measure the wall time and peak memory of a fit, a function in a subprocess, or a command."""

from __future__ import annotations

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import slimbayes as sb
from slimbayes.exceptions import ModelWarning

_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024

# A child inherits its parent's ru_maxrss, so the command is started from a small launcher process.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[2:], check=True, stdout=subprocess.DEVNULL, timeout=float(sys.argv[1]))
seconds = time.perf_counter() - start
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
"""


@cache
def warm_up_kernels(model_class: type, **settings: Any) -> None:
    """Compile or load a model's kernels, so that no case's time includes that."""
    # The tables have a column for convergence, and standard error is kept for failures.
    for category in (sb.ConvergenceWarning, sb.DataWarning, ModelWarning):
        warnings.simplefilter("ignore", category)
    model = model_class(**settings, chains=2, draws=10, n_jobs=1, random_state=0, progress=False)
    problem = sb.simulate.dag(5, 400, edges_per_variable=0.5, n_hidden=1, random_state=0)
    per_row = {"times": problem.data.index % 40} if settings.get("prior") == "gp" else {}
    nonlinear = sb.simulate.dag(5, 400, mechanism="heteroscedastic", random_state=0)
    for table in (problem.data, problem.data.mask(problem.data > 2.5), nonlinear.data):
        model.fit(table, **per_row).score(table, **per_row)


def time_fit(model: Any, data: Any, **per_row: Any) -> tuple[Any, float]:
    """Return the fitted model and the seconds that `fit` took, with the kernels already loaded."""
    settings = model.get_params()
    warm_up_kernels(
        type(model), **{key: settings[key] for key in ("search", "prior") if key in settings}
    )
    start = time.perf_counter()
    model.set_params(progress=False).fit(data, **per_row)
    return model, time.perf_counter() - start


def run_in_subprocess(function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
    """Call a module-level `function` in a fork of a process that has only loaded the kernels."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.suites", "benchmarks.warm"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_call_and_send, args=(sender, function, arguments))
    process.start()
    sender.close()  # so that a crash of the child ends the wait
    try:
        if not receiver.poll(timeout):
            raise TimeoutError(f"no result within {timeout:g} seconds")
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def _call_and_send(sender: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    sender.send(function(*arguments))


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_UNIT / 1e6


def time_command(
    command: Sequence[Any], directory: Path, timeout: float, environment: Mapping[str, str]
) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of `command`."""
    launch = [sys.executable, "-c", _LAUNCHER, str(timeout), *map(str, command)]
    completed = subprocess.run(
        launch, cwd=directory, env={**os.environ, **environment}, capture_output=True, text=True
    )
    if completed.returncode:
        raise RuntimeError(completed.stderr)
    seconds, peak = json.loads(completed.stdout)
    return seconds, peak * _BYTES_PER_UNIT / 1e6
