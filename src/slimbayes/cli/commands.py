"""The commands and their flags. The implementations are imported lazily, to keep --help fast."""

# ruff: noqa: B008  (the defaults are frozen)

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from slimbayes import __version__
from slimbayes.cli import options as flags
from slimbayes.cli.request import Request

app = App(
    name="slimbayes",
    help="Causal networks and hidden factors from a table, with posterior uncertainty.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

File = Annotated[
    Path,
    Parameter(
        help="Rows by variables: CSV, TSV (also gzipped), xlsx, Parquet or h5ad.",
        group=flags.SECTIONS["Table"],
    ),
]
MoreFiles = Annotated[
    Path,
    Parameter(
        name="FILE",
        help="Further views of the same samples, joined by row label. An .h5mu file holds several.",
        group=flags.SECTIONS["Table"],
    ),
]


@app.command(sort_key=0)
def dag(
    file: File,
    /,
    *,
    table: flags.TableOptions = flags.TableOptions(),
    experiments: flags.InterventionOptions = flags.InterventionOptions(),
    search: flags.SearchOptions = flags.SearchOptions(),
    graph: flags.GraphOptions = flags.GraphOptions(),
    confounding: flags.ConfoundingOptions = flags.ConfoundingOptions(),
    time: flags.TimeOptions = flags.TimeOptions(),
    lags: flags.LagOptions = flags.LagOptions(),
    horizons: flags.HorizonOptions = flags.HorizonOptions(),
    sampling: flags.SamplingOptions = flags.SamplingOptions(),
    output: flags.OutputOptions = flags.OutputOptions(),
    summary: flags.SummaryOptions = flags.SummaryOptions(),
    graph_output: flags.GraphOutputOptions = flags.GraphOutputOptions(),
    effects: flags.EffectOptions = flags.EffectOptions(),
    experiment_output: flags.ExperimentOutputOptions = flags.ExperimentOutputOptions(),
) -> None:
    """Learn what drives what: a network, with a probability for each edge."""
    from slimbayes.cli.jobs import fit_file

    fit_file(Request.from_arguments(locals()), "DAG")


@app.command(sort_key=1)
def factors(
    file: File,
    /,
    *more_files: MoreFiles,
    table: flags.TableOptions = flags.TableOptions(),
    loadings: flags.LoadingOptions = flags.LoadingOptions(),
    factor_prior: flags.FactorPriorOptions = flags.FactorPriorOptions(),
    time: flags.TimeOptions = flags.TimeOptions(),
    sampling: flags.SamplingOptions = flags.SamplingOptions(),
    output: flags.OutputOptions = flags.OutputOptions(),
    summary: flags.SummaryOptions = flags.SummaryOptions(),
    covariates: flags.CovariateOptions = flags.CovariateOptions(),
    annotations: flags.AnnotationOptions = flags.AnnotationOptions(),
    color: flags.ColorOptions = flags.ColorOptions(),
) -> None:
    """Find the few hidden factors behind many variables."""
    from slimbayes.cli.jobs import fit_file

    fit_file(Request.from_arguments(locals()), "Factors")


@app.command(sort_key=2)
def hybrid(
    file: File,
    /,
    *,
    table: flags.TableOptions = flags.TableOptions(),
    experiments: flags.InterventionOptions = flags.InterventionOptions(),
    graph: flags.GraphOptions = flags.GraphOptions(),
    hidden: flags.ConfounderOptions = flags.ConfounderOptions(),
    factor_prior: flags.FactorPriorOptions = flags.FactorPriorOptions(),
    time: flags.TimeOptions = flags.TimeOptions(),
    lags: flags.LagOptions = flags.LagOptions(),
    horizons: flags.HorizonOptions = flags.HorizonOptions(),
    sampling: flags.SamplingOptions = flags.SamplingOptions(),
    output: flags.OutputOptions = flags.OutputOptions(),
    summary: flags.SummaryOptions = flags.SummaryOptions(),
    graph_output: flags.GraphOutputOptions = flags.GraphOutputOptions(),
    effects: flags.EffectOptions = flags.EffectOptions(),
    experiment_output: flags.ExperimentOutputOptions = flags.ExperimentOutputOptions(),
) -> None:
    """Learn a network in which some causes were not measured."""
    from slimbayes.cli.jobs import fit_file

    fit_file(Request.from_arguments(locals()), "Hybrid")


@app.command(sort_key=3)
def compare(
    file: File,
    /,
    *,
    table: flags.TableOptions = flags.TableOptions(),
    experiments: flags.InterventionOptions = flags.InterventionOptions(),
    search: flags.SearchOptions = flags.SearchOptions(),
    graph: flags.GraphOptions = flags.GraphOptions(),
    loadings: flags.LoadingOptions = flags.LoadingOptions(),
    hidden: flags.ConfounderOptions = flags.ConfounderOptions(),
    time: flags.TimeOptions = flags.TimeOptions(),
    lags: flags.LagOptions = flags.LagOptions(),
    covariates: flags.CovariateOptions = flags.CovariateOptions(),
    comparison: flags.ComparisonOptions = flags.ComparisonOptions(),
    sampling: flags.SamplingOptions = flags.SamplingOptions(),
    output: flags.OutputOptions = flags.OutputOptions(),
) -> None:
    """Rank models by how well they predict held-out rows."""
    from slimbayes.cli.jobs import compare_models

    compare_models(Request.from_arguments(locals()))


@app.command(sort_key=4)
def report(
    fit: Annotated[Path, Parameter(help="A saved fit, such as out/fit.nc.")],
    /,
    *,
    output: flags.OutputOptions = flags.OutputOptions(),
    summary: flags.SummaryOptions = flags.SummaryOptions(),
    graph_output: flags.GraphOutputOptions = flags.GraphOutputOptions(),
    effects: flags.EffectOptions = flags.EffectOptions(),
    experiment_output: flags.ExperimentOutputOptions = flags.ExperimentOutputOptions(),
    annotations: flags.AnnotationOptions = flags.AnnotationOptions(),
    color: flags.ColorOptions = flags.ColorOptions(),
) -> None:
    """Redraw the report of a saved fit, without fitting again.

    It is written beside the fit, or to the .html file given as -o. A directory given as -o also
    receives the tables.
    """
    from slimbayes.cli.jobs import rebuild_report

    rebuild_report(Request.from_arguments(locals()))


@app.command(sort_key=5)
def demo(
    *,
    sampling: flags.SamplingOptions = flags.SamplingOptions(),
    output: flags.OutputOptions = flags.OutputOptions(),
    summary: flags.SummaryOptions = flags.SummaryOptions(),
) -> None:
    """Learn a network from the diabetes study that ships with scikit-learn."""
    from slimbayes.cli.jobs import fit_demo

    fit_demo(Request.from_arguments(locals()))
