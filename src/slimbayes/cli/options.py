"""The declarations of all flags.

A field with the name of an estimator's parameter is passed to each estimator that has this
parameter. `_create_side_file_field` names the function that reads a flag's file, and
`_create_columns_field` names the argument of `fit` that receives a flag's columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

from cyclopts import Group, Parameter, validators

NoiseFamily = Literal["adaptive", "laplace", "student", "gaussian"]
Prior = Literal["adaptive", "laplace", "student", "gaussian", "gp", "tp"]
Kernel = Literal["rbf", "matern12", "matern32", "matern52", "periodic"]
Family = Literal["dag", "factors", "hybrid"]

Switch = Annotated[bool, Parameter(show_default=False)]
Column = Annotated[str | None, Parameter(metavar="COLUMN")]
Columns = Annotated[
    tuple[str, ...], Parameter(metavar="COLUMN", show_default=False, json_list=False)
]
SideFile = Annotated[Path | None, Parameter(metavar="FILE")]
T = TypeVar("T")
_STEP_RANGE = validators.Number(gte=1, lte=10_000)

_SECTION_TITLES = (
    "Table", "Experiments", "Network", "Time", "Effects", "Factors", "Comparison", "Sampling",
    "Output",
)  # fmt: skip
SECTIONS = {title: Group(title, sort_key=index) for index, title in enumerate(_SECTION_TITLES)}


@dataclass_transform(kw_only_default=True)
def _register_flags(title: str) -> Callable[[type[T]], type[T]]:
    """Make the fields of a class into flags, under one heading of the help."""
    flat = Parameter(name="*", group=SECTIONS[title])
    return lambda cls: flat(dataclass(frozen=True, kw_only=True)(cls))


def _describe_values(metavar: str) -> Parameter:
    return Parameter(metavar=metavar, show_default=False, json_list=False)


def _create_side_file_field(reader: str) -> Any:
    """Declare a flag whose file is read by the function `reader` of `io.side_files`."""
    return field(default=None, metadata={"reader": reader})


def _create_columns_field(argument: str, *, is_label: bool) -> Any:
    """Declare a repeatable flag for `fit(argument=columns)`. Label columns are read as text."""
    return field(default=(), metadata={"argument": argument, "is_label": is_label})


@_register_flags("Table")
class TableOptions:
    group: Columns = _create_columns_field("groups", is_label=True)
    "The column of conditions or batches, each of which may change any variable."
    ignore: Columns = ()
    "A column to leave out. Repeat the flag for more."
    column_types: Annotated[Columns, Parameter(metavar="TYPES")] = ()
    """One type for all columns, NAME=TYPE pairs, or a table of name and type. The types are \
continuous, binary, ordinal, categorical, count and censored; by default they are inferred."""
    log: Switch = False
    "Take logarithms first."
    log_offset: float | None = None
    "Take log(x + c) with this c."
    transpose: Switch = False
    "The file has a variable in each row."
    sheet: str | None = None
    "The sheet of a workbook."
    layer: str | None = None
    "The layer of an .h5ad file."
    header: Annotated[bool | None, Parameter(negative="--no-header")] = None
    "Whether a first row of numbers names the columns."
    decimal: Annotated[Literal[".", ","] | None, Parameter(show_choices=False)] = None
    "The decimal mark (. or ,), if the file does not show it."
    encoding: str | None = None
    "The encoding, if it is not UTF-8, UTF-16 or Windows-1252."


@_register_flags("Experiments")
class InterventionOptions:
    targets: SideFile = None
    "A table of each group and the target of its intervention."
    interventions: Column = None
    "Instead, the column that names each row's target."


@_register_flags("Experiments")
class ExperimentOutputOptions:
    compare_groups: Annotated[tuple[str, str] | None, _describe_values("A B")] = None
    "Write group_comparison.csv: each edge's weights in these two groups."
    suggest_experiments: Switch = False
    "Write experiments.csv: the variables, ranked by what an experiment on each would reveal."
    manipulable: Columns = ()
    "A variable that such an experiment can target; by default, any. Repeat the flag for more."


@_register_flags("Network")
class SearchOptions:
    search: Literal["graph", "factor"] = "graph"
    "Search over graphs, or over orders by way of a factor model."


@_register_flags("Network")
class ConfoundingOptions:
    confounding: Literal["auto", "none"] = "auto"
    "Allow for hidden causes where the residuals point to them, or assume that there is none."


@_register_flags("Network")
class GraphOptions:
    noise: NoiseFamily = "adaptive"
    "The noise distribution; adaptive learns one for each variable."
    mechanism: Literal["adaptive", "linear"] = "adaptive"
    "Learn each relation's form (line, curve, interaction, varying spread), or fit only lines."
    temperature: Annotated[str, Parameter(metavar="T")] = "auto"
    "The correction for a misspecified model: auto, or a number from 1, the plain posterior."
    required: SideFile = _create_side_file_field("read_edges")
    "A table of source and target: edges that must be present."
    forbidden: SideFile = _create_side_file_field("read_edges")
    "A table of source and target: edges that must be absent."
    tiers: SideFile = _create_side_file_field("read_tiers")
    "A table of name and tier: no edge leads to a lower tier."
    edge_prior: str | None = _create_side_file_field("read_edge_prior")
    "Each edge's prior probability: a number, or a table of source, target and probability."
    order: Columns = ()
    "All variables from first cause to last effect, separated by commas."
    structure: SideFile = _create_side_file_field("read_edges")
    "A table of source and target: the whole graph, whose weights alone are fitted."


@_register_flags("Factors")
class LoadingOptions:
    n_factors: int | None = None
    "The maximum number of factors; by default selected from the data, or none beyond a network's."
    sparsity: Literal["auto", "exact", "approximate"] = "auto"
    "Whether unneeded loadings are exactly 0, or only small; auto selects from the data."
    network: SideFile = _create_side_file_field("read_network")
    "A prior network: a table of source, target and perhaps weight, or a matrix."
    network_mode: Literal["auto", "soft", "fixed", "weighted", "perturbation"] = "auto"
    "soft may drop and add links, and fixed learns only their weights; the last two learn neither."


@_register_flags("Factors")
class CovariateOptions:
    covariates: Annotated[Columns, Parameter(alias="--covariate")] = _create_columns_field(
        "covariates", is_label=False
    )
    "A column whose effects are removed, or a file of them. Repeat the flag for more."


@_register_flags("Factors")
class AnnotationOptions:
    annotations: Annotated[tuple[Path, ...], _describe_values("FILE")] = ()
    "A table about the rows, matched by label. Other flags may name its columns."
    associate: Columns = ()
    "A column to correlate with each factor, or a file of them. It is not modelled."


@_register_flags("Factors")
class ConfounderOptions:
    n_hidden: int = 20
    "The maximum number of hidden causes."


@_register_flags("Factors")
class FactorPriorOptions:
    prior: Prior = "adaptive"
    "The distribution of the factors; gp and tp are smooth in time."
    kernel: Kernel = "rbf"
    "The covariance function of gp and tp factors."


@_register_flags("Time")
class LagOptions:
    max_lag: int | None = None
    "The longest delay of an edge, in steps; by default learned with --time, and otherwise 0."


@_register_flags("Time")
class HorizonOptions:
    responses: Annotated[int | None, Parameter(metavar="STEPS", validator=_STEP_RANGE)] = None
    "Write responses.csv: the impulse responses over this many steps."
    forecast: Annotated[int | None, Parameter(metavar="STEPS", validator=_STEP_RANGE)] = None
    "Write forecast.csv: the predictions for this many steps after the last row."


@_register_flags("Time")
class TimeOptions:
    time: Columns = _create_columns_field("times", is_label=False)
    "The column of times or dates. Repeat the flag for coordinates."
    series: Columns = _create_columns_field("series", is_label=True)
    "The column of subjects that have levels or curves of their own. Repeat the flag for more."


@_register_flags("Comparison")
class ComparisonOptions:
    model: Annotated[tuple[Family, ...], Parameter(show_default=False)] = ()
    "A model family to compare. Repeat the flag; by default, those that suit the table."
    prior: Annotated[tuple[Prior, ...], Parameter(show_default=False)] = ()
    "A factor prior to compare. Repeat the flag; by default adaptive and, with times, gp."
    kernel: Annotated[tuple[Kernel, ...], Parameter(show_default=False)] = ()
    "A kernel to compare for gp and tp. Repeat the flag; by default rbf."
    cv: float = 5
    "The number of folds, or the fraction of rows to hold out once, such as 0.2."


@_register_flags("Sampling")
class SamplingOptions:
    seed: int | None = None
    "Makes the run repeatable. Without it, the seed that was used is shown."
    chains: int = 4
    "The number of chains."
    draws: int | None = None
    "Draws for each chain; by default, until convergence."
    n_jobs: Annotated[int, Parameter(alias="-j")] = -1
    "Chains or folds that run at once; -1 uses every core."
    progress: Annotated[bool | None, Parameter(negative="--no-progress")] = None
    "Show a progress bar; by default, on a terminal."
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    "The address of a Dask scheduler to run on."


@_register_flags("Output")
class OutputOptions:
    output: Annotated[Path | None, Parameter(alias="-o", metavar="DIR")] = None
    "A directory for the tables, the report and the saved fit."
    force: Switch = False
    "Replace files there that an earlier run did not write."


@_register_flags("Output")
class SummaryOptions:
    min_probability: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0.5
    "Omit less probable edges and loadings from the tables."
    level: Annotated[float, Parameter(validator=validators.Number(gt=0, lt=1))] = 0.9
    "The probability mass of the intervals."


@_register_flags("Output")
class GraphOutputOptions:
    effects: Switch = False
    "List total effects in place of the edges, and write effects.csv."
    reference: SideFile = _create_side_file_field("read_reference")
    "A table of source and target, or a saved fit (.nc), to count right and wrong edges against."


@_register_flags("Effects")
class EffectOptions:
    effect: Annotated[tuple[tuple[str, str], ...], _describe_values("TREATMENT OUTCOME")] = ()
    "Estimate this effect and its adjustment set. Repeat the flag for more."
    treatment_values: Annotated[
        tuple[tuple[str, str, str], ...], _describe_values("TREATMENT FROM TO")
    ] = ()
    "The two values to contrast; by default each level against the first, or the quartiles."
    outcome_level: Annotated[tuple[tuple[str, str], ...], _describe_values("OUTCOME LEVEL")] = ()
    "The level of a categorical outcome whose probability changes; by default each."


@_register_flags("Output")
class ColorOptions:
    color_by: Annotated[Column, Parameter(alias="--colour-by")] = None
    "A column of labels that is not modelled, by which the report colours the scores."
