"""The time and memory of each feature, through the library and the command line."""

from __future__ import annotations

import io
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import pandas as pd

import slimbayes as sb
from benchmarks.costs import COLUMNS, Command, Cost, build_fit_operation
from benchmarks.suite import Options, Row, Suite
from benchmarks.suites.real import OBSERVATIONAL_CELLS
from slimbayes.simulate import dag, factors, smooth_factors


def _build_network_case(description: str, model: Any, *size: int, **design: Any) -> Cost:
    per_row = {"groups": "groups", "interventions": "targets"} if "n_experiments" in design else {}
    return Cost(description, partial(dag, *size, **design), build_fit_operation(model, **per_row))


def _fit_with_network(mode: str, problem: Any) -> Any:
    network = problem.prior_network(wrong=0.2, random_state=0)
    return build_fit_operation(sb.Factors(network=network, network_mode=mode))(problem)


_SPARSE = partial(factors, 500, 300, 5)
_SMOOTH = partial(smooth_factors, 100, 200, 3)
_SPARSE_SIZE, _SMOOTH_SIZE = "500 x 300, 5 factors", "100 x 200 times, 3 factors"

_FIT_CASES = {
    "dag-small": _build_network_case("8 x 300", sb.DAG(), 8, 300),
    "dag-large": _build_network_case("200 x 1,000", sb.DAG(), 200, 1000),
    "dag-dense": _build_network_case(
        "25 x 1,500, 6 edges each", sb.DAG(), 25, 1500, edges_per_variable=6
    ),
    "dag-hubs": _build_network_case("80 x 800", sb.DAG(), 80, 800, graph="hubs"),
    "dag-gaussian-data": _build_network_case("40 x 800", sb.DAG(), 40, 800, noise="gaussian"),
    "dag-wide": _build_network_case("120 x 60", sb.DAG(), 120, 60),
    "dag-experiments": _build_network_case(
        "30 x 2,000, 10 targets", sb.DAG(), 30, 2000, n_experiments=10
    ),
    "dag-missing": _build_network_case("20 x 1,000, 10% missing", sb.DAG(), 20, 1000, missing=0.1),
    **{
        f"dag-{distribution}": _build_network_case(
            "30 x 800", sb.DAG(noise=distribution), 30, 800, noise=distribution
        )
        for distribution in ("laplace", "student", "gaussian")
    },
    "dag-factor-search": _build_network_case("12 x 800", sb.DAG(search="factor"), 12, 800),
    "hybrid": _build_network_case("15 x 1,500, 2 hidden", sb.Hybrid(), 15, 1500, n_hidden=2),
    "factors-small": Cost(
        "20 x 100, 2 factors", partial(factors, 20, 100, 2), build_fit_operation(sb.Factors())
    ),
    **{
        f"factors-{distribution}": Cost(
            _SPARSE_SIZE, _SPARSE, build_fit_operation(sb.Factors(prior=distribution))
        )
        for distribution in ("adaptive", "laplace", "student", "gaussian")
    },
    "factors-missing": Cost(
        f"{_SPARSE_SIZE}, 10% missing",
        partial(_SPARSE, missing=0.1),
        build_fit_operation(sb.Factors()),
    ),
    **{
        f"factors-{mode}-network": Cost(_SPARSE_SIZE, _SPARSE, partial(_fit_with_network, mode))
        for mode in ("soft", "fixed")
    },
    **{
        f"factors-{prior}-{kernel}": Cost(
            _SMOOTH_SIZE,
            _SMOOTH,
            build_fit_operation(sb.Factors(6, prior=prior, kernel=kernel), times="times"),
        )
        for prior, kernel in [("gp", "rbf"), ("gp", "matern32"), ("tp", "rbf")]
    },
}


def _simulate_and_fit(
    make_input: Callable[..., Any], operation: Callable[[Any], Any], random_state: int
) -> Any:
    problem = make_input(random_state=random_state)
    return operation(problem), problem.data


def _build_post_fit_case(fit: str, operation: Callable[[Any, Any], Any]) -> Cost:
    """Return a case that measures `operation` on the fitted model and table of the case `fit`."""
    case = _FIT_CASES[fit]
    return Cost(
        f"the fit of {fit}",
        partial(_simulate_and_fit, case.make_input, case.operation),
        partial(_apply_to_fit, operation),
    )


def _apply_to_fit(operation: Callable[[Any, Any], Any], fitted: tuple[Any, Any]) -> None:
    operation(*fitted)


def _call_method(name: str, arguments: tuple[Any, ...], fit: Any, data: Any) -> None:
    getattr(fit, name)(*arguments)


def _call_with_data(name: str, fit: Any, data: Any) -> None:
    getattr(fit, name)(data)


def _run_checks(fit: Any, data: Any) -> None:
    """Rerun the checks, because `check()` only returns the findings stored by `fit`."""
    from slimbayes.data.preprocessing import encode_dataset
    from slimbayes.predictive.checks import run_checks

    run_checks(fit.posterior_, encode_dataset(fit.posterior_.schema, data), fit.get_params())


def _render_plot(fit: Any, data: Any) -> None:
    fit.plot().figure.savefig(io.BytesIO(), format="png")


def _write_report(fit: Any, data: Any) -> None:
    with TemporaryDirectory() as directory:
        fit.report(Path(directory, "report.html"))


def _save_and_load(fit: Any, data: Any) -> None:
    with TemporaryDirectory() as directory:
        fit.save(Path(directory, "fit.nc"))
        sb.load(Path(directory, "fit.nc"))


_POST_FIT_CASES = {
    "edges": _build_post_fit_case("dag-large", partial(_call_method, "edges", ())),
    "effects": _build_post_fit_case("dag-large", partial(_call_method, "effects", ())),
    "sample": _build_post_fit_case("dag-large", partial(_call_method, "sample", (10_000,))),
    "transform": _build_post_fit_case("factors-adaptive", partial(_call_with_data, "transform")),
    "impute": _build_post_fit_case("factors-missing", partial(_call_with_data, "impute")),
    "score-hybrid": _build_post_fit_case("hybrid", partial(_call_with_data, "score_samples")),
    **{
        f"{name}-{model}": _build_post_fit_case(fit, operation)
        for name, operation in [
            ("score", partial(_call_with_data, "score_samples")),
            ("check", _run_checks),
            ("plot", _render_plot),
            ("report", _write_report),
            ("save-load", _save_and_load),
        ]
        for model, fit in [("dag", "dag-large"), ("factors", "factors-adaptive")]
    },
}


def _compare_models(table: pd.DataFrame) -> None:
    models = {"dag": sb.DAG(random_state=0), "factors": sb.Factors(5, random_state=0)}
    sb.compare(models, table, progress=False)


def _serialize_table(suffix: str, n_rows: int, random_state: int) -> tuple[str, bytes]:
    table, buffer = factors(200, n_rows, random_state=random_state).data.round(4), io.BytesIO()
    write = {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[suffix]
    write(buffer, index=False)
    return suffix, buffer.getvalue()


def _read_file(file: tuple[str, bytes]) -> None:
    with TemporaryDirectory() as directory:
        path = Path(directory, f"table.{file[0]}")
        path.write_bytes(file[1])
        sb.read_table(path)


def _compare_sachs(options: Options) -> Row:
    make_input = partial(_read_observational_cells, options.get_data_path("sachs/data.csv"))
    return Cost("DAG and factors, 1,755 cells, 5 folds", make_input, _compare_models)(options)


def _read_observational_cells(path: Path, random_state: int) -> Any:
    return pd.read_csv(path, nrows=OBSERVATIONAL_CELLS).drop(columns="condition")


def _fit_real_table(description: str, file: str, column_count: int, options: Options) -> Row:
    make_input = partial(_read_first_columns, options.get_data_path(file), column_count)
    return Cost(description, make_input, build_fit_operation(sb.DAG()))(options)


def _read_first_columns(path: Path, column_count: int, random_state: int) -> Any:
    return SimpleNamespace(data=pd.read_csv(path, index_col=0).iloc[:, :column_count])


_OTHER_CASES = {
    "dag-proteins": partial(_fit_real_table, "40 x 150", "breast-tcga/protein.csv", 40),
    "dag-lipids": partial(_fit_real_table, "21 x 40", "nutrimouse/lipid.csv", 21),
    "dag-questionnaire": partial(_fit_real_table, "25 x 2,800 ratings", "bfi/items.csv", 25),
    "compare-sachs": _compare_sachs,
    **{
        f"read-{suffix}": Cost(
            f"200 x {n_rows:,}", partial(_serialize_table, suffix, n_rows), _read_file
        )
        for suffix, n_rows in [("csv", 10_000), ("parquet", 10_000), ("xlsx", 500)]
    },
}

_SACHS = "data/sachs/data.csv --group condition"
_ECOLI = "data/ecoli/expression.csv --time time --network data/ecoli/connectivity.csv"
_COMMANDS = {
    "import-baseline": Command(["python", "-c", "import numba, pandas"]),
    "import": Command(["python", "-c", "from slimbayes import DAG"]),
    **{
        name: Command(shlex.split(f"slimbayes {words}"))
        for name, words in {
            "help": "--help",
            "command-sachs": f"dag {_SACHS} --targets data/sachs/targets.csv -o out",
            "command-ecoli": f"factors {_ECOLI} --prior gp -o out",
        }.items()
    },
    "first-compile": Command(["slimbayes", "demo"], cold=True),
}

FEATURES = Suite(
    "Each case in a process of its own, on variables x rows. Memory includes the interpreter, the"
    " libraries and the input. Effective draws are those of the worst reported quantity.",
    COLUMNS,
    _FIT_CASES | _POST_FIT_CASES | _OTHER_CASES | _COMMANDS,
)
