"""Sparse Bayesian models: causal networks and latent factors, with posterior uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slimbayes.imports import defer_import, pause_garbage_collection

if TYPE_CHECKING:
    from slimbayes import simulate
    from slimbayes.dag.estimator import DAG
    from slimbayes.exceptions import ConvergenceWarning, DataWarning, ModelWarning
    from slimbayes.factors.estimator import Factors
    from slimbayes.hybrid.estimator import Hybrid
    from slimbayes.io.loading import load
    from slimbayes.io.readers import read_table
    from slimbayes.model_selection.comparison import compare
    from slimbayes.plotting.plots import plot_comparison
    from slimbayes.plotting.report import report_comparison

__version__ = "0.7.0"
__all__ = [
    "DAG",
    "ConvergenceWarning",
    "DataWarning",
    "Factors",
    "Hybrid",
    "ModelWarning",
    "compare",
    "load",
    "plot_comparison",
    "read_table",
    "report_comparison",
    "simulate",
]

# Imported on first use, so that `slimbayes --help` does not wait for NumPy or Numba.
_MODULE_BY_NAME = {
    "DAG": "dag.estimator",
    "ConvergenceWarning": "exceptions",
    "DataWarning": "exceptions",
    "Factors": "factors.estimator",
    "Hybrid": "hybrid.estimator",
    "ModelWarning": "exceptions",
    "compare": "model_selection.comparison",
    "load": "io.loading",
    "plot_comparison": "plotting.plots",
    "report_comparison": "plotting.report",
    "read_table": "io.readers",
}


def __getattr__(name: str) -> Any:
    if name == "simulate":
        return import_module("slimbayes.simulate")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'slimbayes' has no attribute {name!r}")
    # `sklearn.base` imports `scipy.stats`, which takes longer than Numba and which no fit uses.
    with pause_garbage_collection(), defer_import("scipy.stats"):
        value = getattr(import_module(f"slimbayes.{_MODULE_BY_NAME[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
