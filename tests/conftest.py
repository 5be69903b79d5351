import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets, which the repository does not hold."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("SLIMBAYES_DATA", default))
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real data in {directory}")
    return directory


@pytest.fixture
def default_sigint_handler():
    """Restore Python's handler, since a shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def empty_figures(monkeypatch):
    """Give reports empty figures. Drawing takes nine tenths of a report's time."""
    monkeypatch.setattr("slimbayes.plotting.report.render_svg", lambda *_: "<svg></svg>")
