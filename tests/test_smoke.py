"""One pass through each model and file format, using only the required dependencies.

CI also runs this file with the lowest versions that pyproject.toml allows.
"""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import slimbayes as sb
from slimbayes.cli import run

CHAIN = {("raf", "mek"), ("mek", "érk")}


@pytest.fixture
def table():
    noise = np.random.default_rng(0).exponential(size=(400, 3))
    return pd.DataFrame(noise.cumsum(axis=1), columns=["raf", "mek", "érk"])


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx", "table.parquet"])
def test_file_formats_are_read(table, tmp_path, name):
    table.to_csv(tmp_path / "table.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    table.to_excel(tmp_path / "table.xlsx", index=False)
    table.to_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(sb.read_table(tmp_path / name), table, check_column_type=False)


@pytest.mark.parametrize("command", ["dag", "factors", "hybrid"])
def test_command_writes_a_fit_that_can_be_scored_and_exported(table, tmp_path, command):
    table.to_csv(tmp_path / "table.csv", index=False)
    options = ["--seed", "0", "--chains", "2", "--draws", "50", "-o", str(tmp_path / "out")]
    assert run([command, str(tmp_path / "table.csv"), *options]) == 0
    model = sb.load(tmp_path / "out" / "fit.nc")
    assert model.score(table) > model.score(table.assign(mek=table["mek"].to_numpy()[::-1]))
    assert model.to_datatree()["posterior"].sizes["draw"] == 50
    figure = Figure()
    model.plot(ax=figure.add_subplot())
    figure.savefig(tmp_path / "plot.png")
    if command != "factors":
        assert set(model.to_networkx().edges) == CHAIN
