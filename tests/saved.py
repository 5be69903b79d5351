"""The small saved fits in tests/fits, for tests that need no sampling."""

import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from fits import make

import slimbayes as sb

DIRECTORY = Path(__file__).with_name("fits")
MODELS = ("dag", "factors", "hybrid")
FORMAT_2_MODELS = ("mixed", "typed_factors")


@cache
def fit(name):
    return sb.load(DIRECTORY / f"{name}.nc")


@cache
def render_report(name):
    """The report of a saved fit, as text."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "report.html")
        fit(name).report(path)
        return path.read_text(encoding="utf-8")


@cache
def fit_mixed():
    """A new fit with non-linear mechanisms and discrete columns, shared between tests."""
    return _fit_quietly(make.build_mixed)


@cache
def fit_views():
    """A new factor model of two views, shared between tests."""
    return _fit_quietly(make.build_views)


def _fit_quietly(build):
    model, data, _ = build()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sb.ConvergenceWarning)
        warnings.simplefilter("ignore", sb.ModelWarning)
        return model.fit(data)
