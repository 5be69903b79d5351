"""Validation of flags and side files, where `fit` would not do it before sampling."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from slimbayes.cli import options as flags
from slimbayes.cli.request import Request
from slimbayes.data.limits import Kind, check_variables
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.data.schema import Schema
from slimbayes.factors.prior_network import match_network


def build_schema(
    frame: pd.DataFrame, kind: Kind, log: bool | float, column_types: Any, arguments: dict[str, Any]
) -> Schema:
    """Return the schema that a fit of `frame` will have."""
    options = {"log": log, "column_types": column_types, "allow_categorical": True}
    return prepare_dataset(frame, kind=kind, **options, **arguments)[0]


def validate_output_flags(request: Request, estimator_name: str) -> None:
    """Raise ValueError if a flag requests a table that the fit will not have."""
    is_dag = estimator_name == "DAG"
    learns_lags = is_dag and request.get_options(flags.TimeOptions).time
    has_horizon = request.get_options(flags.HorizonOptions) != flags.HorizonOptions()
    if has_horizon and not (request.get_options(flags.LagOptions).max_lag or learns_lags):
        raise ValueError("--responses and --forecast need a fit with lags: give --max-lag.")
    if request.get_options(flags.ExperimentOutputOptions).compare_groups and not is_dag:
        raise ValueError(
            f"{estimator_name} takes no --compare-groups: its groups share every weight."
        )


def validate_candidates(models: Iterable[Any], schema: Schema) -> None:
    """Raise ValueError for an invalid side file, which `compare` would report after all fits."""
    for model in models:
        if model._kind == "network":
            check_variables(len(schema.names), "network")
            model._build_constraints(schema)
            model._parse_temperature()
        elif model.network is not None:
            match_network(model.network, schema.names)
