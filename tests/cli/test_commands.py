"""End-to-end tests of the commands."""

import dataclasses
import io
import os
import socket
import subprocess
import sys
import typing

import numpy as np
import pandas as pd
import pytest
import saved
import xarray as xr
from fits import make

import slimbayes as sb
from slimbayes.cli import options as flags
from slimbayes.cli import run
from slimbayes.cli.candidates import build_candidates
from slimbayes.exceptions import Finding
from slimbayes.gp.covariance import KERNELS
from slimbayes.gp.process import GP_PRIORS
from slimbayes.likelihoods.mixture_table import FAMILIES
from slimbayes.mcmc import driver

QUICK = " --seed 0 --chains 2 --draws 100 -j 1"
CHAIN = {("raf", "mek"), ("mek", "erk")}


@dataclasses.dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def table(self):
        assert self.code == 0, self.err
        return pd.read_csv(io.StringIO(self.out))

    @property
    def links(self):
        return set(zip(self.table.source, self.table.target, strict=True))


@pytest.fixture
def cli(capsys):
    def run_command(line):
        return Outcome(run(line.split()), *capsys.readouterr())

    return run_command


@pytest.fixture(autouse=True)
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0).uniform(-1, 1, size=(400, 4))
    noise[:, :3] = noise[:, :3].cumsum(axis=1)
    table = pd.DataFrame(noise, columns=["raf", "mek", "erk", "akt"])
    table.to_csv("cells.csv", index=False)
    return table


@pytest.fixture
def no_sampling(monkeypatch):
    monkeypatch.setattr(driver, "_warm_up_chains", lambda *_: pytest.fail("sampling started"))


def write_file(name, text):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)


@pytest.mark.usefixtures("empty_figures")
def test_dag_output_equals_library_result(cli, cells):
    outcome = cli("dag cells.csv -o out" + QUICK)
    assert outcome.links == CHAIN
    expected = sb.DAG(chains=2, draws=100, random_state=0).fit(cells).edges()
    pd.testing.assert_frame_equal(outcome.table, expected, check_dtype=False)
    pd.testing.assert_frame_equal(pd.read_csv("out/edges.csv"), outcome.table)
    assert sorted(os.listdir("out")) == ["edges.csv", "fit.nc", "report.html"]
    assert "4 variables, 400 rows" in outcome.err

    os.remove("out/report.html")
    assert cli("report out/fit.nc").out == outcome.out
    assert os.path.exists("out/report.html")
    assert ("raf", "erk") in cli("report out/fit.nc --effects -o page.html").links
    assert os.path.exists("page.html")


@pytest.mark.usefixtures("empty_figures")
def test_only_unmodified_outputs_are_replaced(cli):
    assert cli("dag cells.csv -o out --effects" + QUICK).code == 0
    assert cli("report out/fit.nc").code == 0
    assert "also holds effects.csv" in cli("dag cells.csv -o out" + QUICK).err
    write_file("out/effects.csv", "source,target,my remark\n")
    assert "effects.csv exists" in cli("dag cells.csv -o out --effects" + QUICK).err
    write_file("known.csv", "source,target\nraf,mek\n")
    write_file("out/reference.csv", "never written by a run\n")
    assert "reference.csv exists" in cli("dag cells.csv -o out --reference known.csv" + QUICK).err
    write_file("mine.html", "<p>What I found with slimbayes</p>")
    assert "--force" in cli("report out/fit.nc -o mine.html").err
    assert cli("dag cells.csv -o out --effects --force" + QUICK).code == 0


@pytest.mark.usefixtures("empty_figures")
def test_side_files_reach_the_fit(cli, cells):
    cells.assign(well=["1.1", "1.10"] * 200, note="x").to_csv("cells.csv", index=False)
    write_file("targets.csv", "well,target\n1.1,\n1.10,akt\n")
    write_file("required.csv", "source,target\nerk,akt\n")
    write_file("forbidden.csv", "source,target\nraf,mek\n")
    write_file("tiers.csv", "name,tier\nmek,1\nerk,2\n")
    side_files = "".join(
        f" --{name} {name}.csv" for name in ("targets", "required", "forbidden", "tiers")
    )
    outcome = cli(
        f"dag cells.csv --group Well --ignore NOTE -o out --edge-prior 0.3{side_files}{QUICK}"
    )
    assert outcome.code == 0, outcome.err
    fit = sb.load("out/fit.nc")
    probability = fit.edge_probability_
    assert probability.loc["erk", "akt"] == 1
    assert probability.loc["raf", "mek"] == probability.loc["erk", "mek"] == 0
    assert list(fit.posterior_.schema.target_groups) == ["1.10"]
    assert fit.edge_prior == 0.3


@pytest.mark.usefixtures("empty_figures")
def test_formula_names_are_escaped_and_round_trip(cli, cells):
    cells.set_axis(["=A1", "IL-1β", "@x\x1b[2J", "<b>"], axis=1).to_csv("cells.csv", index=False)
    outcome = cli("dag cells.csv -o out" + QUICK)
    assert outcome.links == {("'=A1", "IL-1β"), ("IL-1β", "'@x\x1b[2J")}
    assert "\x1b" not in outcome.err
    again = cli("dag cells.csv --structure out/edges.csv --reference out/edges.csv" + QUICK)
    assert again.links == outcome.links
    assert "2 right, 0 reversed, 0 false, 0 missed" in again.err


@pytest.mark.usefixtures("empty_figures")
def test_reference_reaches_the_report(cli, tmp_path):
    write_file("known.csv", "source,target\nraf,mek\n")
    assert cli("dag cells.csv --reference known.csv -o out" + QUICK).code == 0
    assert "1 right, 0 reversed, 1 false" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.usefixtures("empty_figures")
def test_requested_effects_equal_library_results(cli, tmp_path):
    model = saved.fit_mixed()
    model.save("fit.nc")
    outcome = cli(
        "report fit.nc -o out --effect Dose response --treatment-values dose -2 0 "
        "--effect region income --effect age job --outcome-level job c --effect dose cured"
    )
    table = outcome.table.fillna("")
    assert table[["treatment", "from", "to", "outcome_level"]].to_numpy()[:3].tolist() == [
        ["dose", "-2", "0", ""],
        ["region", "$x^$", "north", ""],
        ["region", "$x^$", "south", ""],
    ]
    expected = [
        model.estimate_effect("dose", "response", (-2, 0)),
        model.estimate_effect("region", "income", ("$x^$", "north")),
        model.estimate_effect("region", "income", ("$x^$", "south")),
        model.estimate_effect("age", "job", outcome_level="c"),
        model.estimate_effect("dose", "cured", (-2, 0)),
    ]
    assert table.effect.tolist() == pytest.approx([each.effect for each in expected], rel=1e-4)
    assert table.effect[:3].tolist() == pytest.approx([-4, 0, 10], abs=0.8)
    assert [float(table[end][3]) for end in ("from", "to")] == pytest.approx([32.5, 57.5], abs=3)
    assert "The effect of 'dose' on 'response' is −" in outcome.err
    levels = pd.read_csv("out/level_weights.csv").set_index(["source", "source_level"])
    assert levels.weight["region", "south"].item() == pytest.approx(10, abs=0.8)
    assert "Requested effects" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.usefixtures("empty_figures")
def test_adjustment_set_is_printed_and_written(cli):
    outcome = cli("dag cells.csv --order raf,mek,erk,akt --effect mek erk -o out" + QUICK)
    assert outcome.table.outcome.tolist() == ["erk"]
    assert "Adjustment set: 'raf' (1.00)." in outcome.err
    assert pd.read_csv("out/adjustment_sets.csv").to_numpy().tolist() == [["mek", "erk", "raf", 1]]
    assert len(pd.read_csv("out/edges.csv")) == 2


@pytest.mark.parametrize("flag", ["types.csv", "Code=categorical,erk=continuous"])
@pytest.mark.usefixtures("empty_figures")
def test_model_flags_reach_the_fit(cli, cells, flag):
    cells.assign(code=[1, 2, 3, 4] * 100).to_csv("cells.csv", index=False)
    write_file("types.csv", "name,type\ncode,Categorical\nerk,continuous\nakt,count\n")
    outcome = cli(
        f"dag cells.csv --column-types {flag} --ignore akt --mechanism linear --temperature 2 "
        f"-o out{QUICK}"
    )
    fit = sb.load("out/fit.nc")
    assert fit.column_types == {"code": "categorical", "erk": "continuous"}
    assert (fit.mechanism, fit.temperature_) == ("linear", 2)
    assert outcome.err.count("categorical: 'code'") == outcome.err.count("temperature is 2;") == 1


def test_each_warning_is_printed_once(cli, monkeypatch):
    finding = Finding("curved", "A check failed.")
    monkeypatch.setattr("slimbayes.base.run_checks", lambda *_: ([finding], xr.Dataset()))
    assert cli("dag cells.csv" + QUICK).err.count("A check failed.") == 1
    assert "A check failed." not in cli("compare cells.csv --model dag --cv 2" + QUICK).err


def test_terminal_gets_an_aligned_table(cli, cells, monkeypatch):
    cells.rename(columns={"raf": "[red]raf"}).to_csv("cells.csv", index=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    lines = cli("dag cells.csv --order [red]raf,mek,erk,akt" + QUICK).out.splitlines()
    assert lines[0].split()[:2] == ["source", "target"]
    [line] = [line for line in lines if line.startswith("[red]raf")]
    assert line.index("mek") == lines[0].index("target")


@pytest.mark.usefixtures("empty_figures")
def test_factors_from_genes_in_rows(cli):
    table = pd.DataFrame(np.asarray(sb.simulate.factors(12, 60, 2, random_state=0).data))
    table = table.add_prefix("g").add_prefix("s", axis=0).assign(kind=["a", "b"] * 30)
    table.T.to_csv("genes.tsv.gz", sep="\t")
    outcome = cli("factors genes.tsv.gz --transpose --color-by kind --n-factors 3 -o out" + QUICK)
    assert set(outcome.table.source) == {"factor1", "factor2"}
    assert pd.read_csv("out/scores.csv", index_col=0).index.tolist() == table.index.tolist()


def test_several_files_are_views_with_annotations(cli, tmp_path, request):
    views, annotations = make.create_views()
    views["rna"].assign(note="x").to_csv("rna.csv.gz")
    views["protein"].to_csv("protein.csv")
    annotations[::-1].to_csv("samples.csv")
    outcome = cli(
        "factors rna.csv.gz protein.csv --ignore note --annotations samples.csv --n-factors 3 "
        f"--associate Subtype --color-by subtype --covariates age -o out{QUICK}"
    )
    fit = sb.load("out/fit.nc")
    assert list(fit.posterior_.schema.covariate_columns) == ["age"]
    assert set(zip(outcome.table.view, outcome.table.target, strict=True)) == {*fit.loadings_.index}
    assert "17 variables, 120 rows, 2 views" in outcome.err
    by_view = pd.read_csv("out/variance_by_view.csv", index_col=0)
    np.testing.assert_allclose(by_view, fit.variance_explained_by_view_, rtol=1e-4)
    expected = fit.associate_factors(annotations["subtype"])["correlation"]
    assert expected.abs().max() > 0.6
    np.testing.assert_allclose(pd.read_csv("out/associations.csv").correlation, expected, rtol=1e-4)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(f'id="{name}"' in page for name in ("associations", "scores_by_group", "views"))

    request.getfixturevalue("empty_figures")
    assert cli("report out/fit.nc --associate samples.csv -o again").code == 0
    assert set(pd.read_csv("again/associations.csv").variable) == {"subtype", "age"}
    assert "an input" in cli("factors rna.csv.gz out/scores.csv -o out --force").err


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.usefixtures("empty_figures")
def test_h5mu_file_supplies_views_and_annotations(cli):
    mudata, anndata = pytest.importorskip("mudata"), pytest.importorskip("anndata")
    views, annotations = make.create_views()
    modalities = {view: anndata.AnnData(t.add_prefix(view)) for view, t in views.items()}
    data = mudata.MuData(modalities)
    data.obs["subtype"] = annotations["subtype"]
    data.write("study.h5mu")
    outcome = cli("factors study.h5mu --associate subtype --n-factors 3 -o out" + QUICK)
    assert set(outcome.table.view) == {"rna", "protein"}
    assert pd.read_csv("out/associations.csv").correlation.abs().max() > 0.6


@pytest.mark.usefixtures("empty_figures")
def test_regulators_over_time(cli):
    times = np.repeat(np.arange(12.0), 2)
    noise = 0.1 * np.random.default_rng(0).normal(size=(24, 3))
    table = pd.DataFrame(np.outer(np.sin(times / 2), [1, -1, 2]) + noise, columns=list("abc"))
    table.assign(hour=times).to_csv("course.csv", index=False)
    write_file("network.csv", "gene,CRP\na,1\nb,-1\nc,1\n")
    outcome = cli("factors course.csv --prior gp --time hour --network network.csv -o out" + QUICK)
    assert set(outcome.table.source) == {"CRP"}
    curve = pd.read_csv("out/trajectories.csv")
    assert np.corrcoef(curve["mean"], np.sin(curve.time / 2))[0, 1] > 0.95


@pytest.mark.usefixtures("empty_figures")
def test_hybrid(cli):
    assert cli("hybrid cells.csv --n-hidden 1 -o out" + QUICK).links == CHAIN
    assert {"confounding.csv", "edges.csv", "loadings.csv"} <= set(os.listdir("out"))


def test_compare(cli):
    write_file("wrong.csv", "source,target\nakt,raf\n")
    outcome = cli("compare cells.csv --model dag --structure wrong.csv --cv 0.25 -o out" + QUICK)
    assert outcome.table.model.tolist() == ["dag", "given graph"]
    assert "'dag' predicts held-out rows best" in outcome.err
    assert sorted(os.listdir("out")) == ["comparison.csv", "report.html"]


def test_compare_with_covariates_fits_only_factor_models(cli):
    outcome = cli("compare cells.csv --covariate raf --cv 0.25" + QUICK)
    assert outcome.table.model.tolist() == ["factors"]
    assert "takes no covariates" in cli("compare cells.csv --covariate raf --model dag").err


def test_compare_skips_models_that_take_no_categorical_column(cli, cells):
    cells.assign(code=[1, 2, 3, 4] * 100).to_csv("cells.csv", index=False)
    outcome = cli("compare cells.csv --column-types code=categorical --cv 0.25" + QUICK)
    assert outcome.table[["model"]].to_numpy().tolist() == [["dag"]]
    assert "no other model takes the categorical 'code'" in outcome.err


@pytest.mark.parametrize(
    ("comparison", "given", "per_row", "n_variables", "expected"),
    [
        ({}, {}, {}, 11, ["dag", "factors", "hybrid"]),
        ({}, {}, {}, 2000, ["factors"]),
        ({}, {"network": []}, {}, 9, ["factors", "fixed network", "soft network"]),
        ({}, {}, {"times": "t"}, 9, ["factors", "factors gp"]),
        (
            {"prior": ("tp",), "kernel": ("rbf", "matern32")},
            {},
            {"times": "t"},
            9,
            ["factors tp rbf", "factors tp matern32"],
        ),
    ],
)
def test_candidates_depend_on_flags(comparison, given, per_row, n_variables, expected):
    assert (
        list(build_candidates(flags.ComparisonOptions(**comparison), given, per_row, n_variables))
        == expected
    )


def test_demo(cli):
    outcome = cli("demo" + QUICK)
    assert ("bmi", "progression") in outcome.links
    assert not {("age", "sex"), ("sex", "age")} & outcome.links
    assert "progression" not in set(outcome.table.source)
    assert "binary: 'sex'" in outcome.err


@pytest.mark.usefixtures("no_sampling")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dag missing.csv", "missing.csv: There is no such file"),
        ("dag cells.csv --group Raff", "--group). Did you mean 'raf'?"),
        ("dag cells.csv --ignore mk", "Did you mean 'mek'?"),
        ("dag cells.csv --noise cauchy", "--noise"),
        ("dag cells.csv --group akt --group AKT", "--group names the column 'akt' more than once"),
        ("dag cells.csv --reference empty.csv", "reference"),
        ("dag cells.csv --reference edge.csv --ignore raf", "reference"),
        ("dag cells.csv --reference loop.csv", "reference"),
        ("compare cells.csv --required unknown.csv", "'zap70'"),
        ("compare cells.csv --network unknown.csv", "network"),
        ("dag cells.csv --effect raf zap70", "no variable 'zap70' (given in --effect)"),
        ("dag cells.csv --effect raf RAF", "names 'raf' twice"),
        ("dag cells.csv --effect raf", "--effect"),
        ("dag cells.csv --effect raf mek --treatment-values raf 1 high", "needs a finite value"),
        ("dag cells.csv --effect raf mek --treatment-values raf 1 1.0", "two different values"),
        ("dag cells.csv --effect raf mek --treatment-values erk 0 1", "the treatment 'erk'"),
        ("dag cells.csv --effect raf mek --outcome-level mek 1", "'mek' is continuous"),
        ("dag cells.csv --column-types types.csv", "is not a file"),
        ("dag cells.csv --column-types rf=count", "Did you mean 'raf'?"),
        ("dag cells.csv --column-types raf=integer", "must be one of"),
        ("dag cells.csv --column-types count", "has type count, but holds"),
        ("dag cells.csv --temperature warm", "--temperature must be"),
        ("compare cells.csv --temperature 0.5", "at least 1"),
        ("dag cells.csv --chains 0", "chains must be"),
        ("dag cells.csv -j 0", "--n-jobs"),
        ("dag cells.csv --level 90", "--level"),
        ("dag cells.csv --targets cells.csv", "--targets needs one --group"),
        ("dag cells.csv --tiers cells.csv", "cells.csv: The file needs one column each named"),
        ("dag dirty.csv", "'b' has 'oops' in data row 2"),
        ("dag wide.csv", "2,500 columns"),
        ("factors cells.csv cells.csv", "Two files give the view 'cells'"),
        ("factors cells.csv dirty.csv --ignore zap70", "no column 'zap70'"),
        ("factors cells.csv --associate rf", "--associate). Did you mean 'raf'?"),
        ("factors cells.csv --associate dirty.csv", "cannot be matched to the 400 rows"),
        ("factors cells.csv --annotations absent.csv", "absent.csv: There is no such file"),
        ("factors cells.csv --time raf", "--prior gp"),
        ("compare cells.csv --kernel rbf", "--time"),
        ("report cells.csv", "cells.csv"),
    ],
)
def test_bad_input_prints_one_message_and_writes_nothing(cli, line, message):
    write_file("dirty.csv", "a,b\n1.5,2\n3,oops\n4,1\n")
    for name, row in {
        "empty": "",
        "edge": "raf,mek",
        "loop": "raf,raf",
        "unknown": "raf,zap70",
    }.items():
        write_file(f"{name}.csv", f"source,target\n{row}\n")
    if "wide.csv" in line:
        write_file(
            "wide.csv", ",".join(map("g{}".format, range(2_500))) + "\n" + "1," * 2_499 + "1"
        )
    outcome = cli(line + " -o new/out")
    assert (outcome.code, outcome.out) == (2, "")
    [error_line] = outcome.err.splitlines()
    assert message in error_line
    assert not os.path.exists("new")


@pytest.mark.usefixtures("no_sampling")
def test_output_is_checked_before_sampling(cli):
    assert "Cannot write to the directory" in cli("dag cells.csv -o cells.csv/out").err
    write_file("edges.csv", "source,target\nraf,mek\n")
    assert "an input" in cli("dag cells.csv --required edges.csv -o . --force").err
    assert "--force" in cli("dag cells.csv -o .").err
    assert pd.read_csv("edges.csv").shape == (1, 2)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.usefixtures("empty_figures")
def test_failed_write_changes_no_file(cli, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    cli("dag cells.csv -o out" + QUICK)
    before = read_files(tmp_path / "out")
    monkeypatch.setattr(sb.DAG, "save", raise_disk_full)
    outcome = cli("dag cells.csv -o out --ignore erk" + QUICK)
    assert outcome.code == 1
    assert "No space left" in outcome.err
    assert "raf,mek" in outcome.out
    assert read_files(tmp_path / "out") == before


@pytest.mark.usefixtures("empty_figures")
def test_partial_fit_does_not_replace_a_complete_one(cli, tmp_path, monkeypatch):
    def sample_and_interrupt(*arguments):
        sample(*arguments)
        raise KeyboardInterrupt

    cli("dag cells.csv -o out" + QUICK)
    before, sample = read_files(tmp_path / "out"), driver._extend_chain
    monkeypatch.setattr(driver, "_extend_chain", sample_and_interrupt)
    outcome = cli("dag cells.csv -o out --order raf,mek,erk,akt" + QUICK)
    assert outcome.code == 130
    assert "partial" in outcome.err
    assert read_files(tmp_path / "out") == before
    [saved] = tmp_path.glob("out/partial-*/fit.nc")
    assert sb.load(saved).diagnostics_.partial


def test_scheduler_runs_single_job_with_identical_result(cli):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        line = f"dag cells.csv --seed 0 --draws 50 -j 1 --scheduler {cluster.scheduler_address}"
        remote = cli(line)
        assert cluster.scheduler.n_tasks > 0
    assert remote.table.equals(cli("dag cells.csv --seed 0 --draws 50").table)


def test_unreachable_scheduler_is_reported(cli, monkeypatch):
    monkeypatch.setattr("slimbayes.cli.scheduler._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        outcome = cli(f"dag cells.csv --scheduler tcp://127.0.0.1:{unused_socket.getsockname()[1]}")
    assert outcome.code == 2
    assert "No Dask scheduler answers" in outcome.err


@pytest.mark.parametrize(
    ("estimator", "classes"),
    [
        (
            "DAG",
            [flags.GraphOptions, flags.SearchOptions, flags.ConfoundingOptions, flags.LagOptions],
        ),
        ("Factors", [flags.LoadingOptions, flags.FactorPriorOptions]),
        (
            "Hybrid",
            [
                flags.GraphOptions,
                flags.ConfounderOptions,
                flags.FactorPriorOptions,
                flags.LagOptions,
            ],
        ),
    ],
)
def test_every_option_has_a_flag_with_its_default(estimator, classes):
    defaults = {"log": flags.TableOptions().log, "random_state": flags.SamplingOptions().seed}
    for group in [*classes, flags.SamplingOptions]:
        defaults |= dataclasses.asdict(group())
    del defaults["seed"], defaults["scheduler"]
    # These flags are repeatable or implicit, and have no value of their own by default.
    unset = dict.fromkeys(["order", "column_types", "views"])
    assert defaults | unset == getattr(sb, estimator)().get_params() | unset


def test_flag_choices_match_library():
    assert set(typing.get_args(flags.NoiseFamily)) == set(FAMILIES)
    assert set(typing.get_args(flags.Prior)) == {*FAMILIES, *GP_PRIORS}
    assert set(typing.get_args(flags.Kernel)) == set(KERNELS)


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "slimbayes", "compare", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--structure" in process.stdout
    assert not {"numpy", "pandas", "numba"} & set(process.stderr.split())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigterm_writes_the_partial_fit(tmp_path):
    script = """
import os, signal, slimbayes.cli
from slimbayes.mcmc import driver

def terminate_at_step_50():
    steps.append(None)
    if len(steps) == 50:
        os.kill(os.getpid(), signal.SIGTERM)
    check_cancelled()

steps, check_cancelled = [], driver.check_cancelled
driver.check_cancelled = terminate_at_step_50
slimbayes.cli.main()
"""
    arguments = "dag cells.csv -j 1 --chains 1 --draws 100000 -o out"
    command = [sys.executable, "-c", script, *arguments.split()]
    assert subprocess.run(command, capture_output=True).returncode == 143
    assert sorted(os.listdir("out")) == ["edges.csv", "fit.nc", "report.html"]
    assert sb.load("out/fit.nc").diagnostics_.partial
