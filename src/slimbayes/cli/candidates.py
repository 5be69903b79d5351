"""Selection of the models that `slimbayes compare` fits, from its flags and the table's size."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import slimbayes as sb
from slimbayes.cli.inputs import format_flag
from slimbayes.cli.messages import print_message
from slimbayes.cli.options import ComparisonOptions
from slimbayes.data.labels import format_labels
from slimbayes.gp.process import GP_PRIORS

# Above these variable counts, cross-validation is too slow to run by default.
_MAX_VARIABLES = {"dag": 200, "hybrid": 30}
# A model with a given structure does not receive these.
_GRAPH_SEARCH_OPTIONS = ("search", "required", "forbidden", "tiers", "edge_prior", "order")
MODEL_PARAMETERS = {
    "dag": set(sb.DAG().get_params()),
    "factors": set(sb.Factors().get_params()),
    "hybrid": set(sb.Hybrid().get_params()),
}


def build_candidates(
    comparison: ComparisonOptions,
    given: dict[str, Any],
    per_row: dict[str, Any],
    variable_count: int,
    categorical_names: Collection[Any] = (),
) -> dict[Any, Any]:
    """Return {name: estimator}. `given` has the model options that differ from the defaults."""
    families = comparison.model or _select_families(comparison, given, per_row, variable_count)
    if len(categorical_names) and not comparison.model and "dag" in families:
        print_message(
            f"Only dag is fitted, since no other model takes the categorical "
            f"{format_labels(categorical_names)}. To compare all, use --group or --ignore.",
            "note",
        )
        families = ["dag"]
    unused = set(given).difference(*(MODEL_PARAMETERS[family] for family in families))
    if unused:
        flag = format_flag(min(unused))
        raise ValueError(f"{flag} applies to none of the models chosen with --model.")
    priors = _list_factor_priors(comparison, "times" in per_row, "max_lag" in given)
    options = {
        family: {name: given[name] for name in MODEL_PARAMETERS[family] & set(given)}
        for family in families
    }
    models = _build_networks(options["dag"]) if "dag" in options else {}
    if "factors" in options:
        models |= _build_factor_models(options["factors"], priors)
    if "hybrid" in options:
        models |= {
            f"hybrid{suffix}": sb.Hybrid(**options["hybrid"], **prior)
            for suffix, prior in priors.items()
        }
    return models


def _select_families(
    comparison: ComparisonOptions,
    given: dict[str, Any],
    per_row: dict[str, Any],
    variable_count: int,
) -> list[str]:
    has_factor_flags = (
        {"times", "covariates"} & set(per_row) or "network" in given or comparison.prior
    )
    network_options = set(given) - MODEL_PARAMETERS["factors"]
    is_requested = {
        "dag": bool(network_options & MODEL_PARAMETERS["dag"]) or "interventions" in per_row,
        "hybrid": bool(network_options - MODEL_PARAMETERS["dag"]),
    }
    families = ["factors"]
    for family, max_variables in _MAX_VARIABLES.items():
        if is_requested[family] or (variable_count <= max_variables and not has_factor_flags):
            families.append(family)
        elif not has_factor_flags:
            print_message(
                f"Above {max_variables} variables, {family} is fitted only with --model {family}.",
                "note",
            )
    return families


def _list_factor_priors(
    comparison: ComparisonOptions, has_times: bool, has_lags: bool
) -> dict[str, dict[str, Any]]:
    """Return the options of each factor prior, keyed by the suffix of the model's name."""
    names = comparison.prior or (("adaptive", "gp") if has_times else ("adaptive",))
    has_gp_prior = any(prior in GP_PRIORS for prior in names)
    is_unused = has_times and not (has_gp_prior or has_lags)
    if is_unused or (has_gp_prior and not has_times) or (comparison.kernel and not has_gp_prior):
        raise ValueError("--time, --kernel and the priors gp and tp only work together.")
    priors: dict[str, dict[str, Any]] = {}
    for prior in names:
        suffix = "" if prior == "adaptive" else f" {prior}"
        if prior in GP_PRIORS and comparison.kernel:
            priors |= {
                f"{suffix} {kernel}": {"prior": prior, "kernel": kernel}
                for kernel in comparison.kernel
            }
        else:
            priors[suffix] = {"prior": prior}
    return priors


def _build_networks(options: dict[str, Any]) -> dict[str, Any]:
    models = {"dag": sb.DAG(**options).set_params(structure=None)}
    if "structure" in options:
        shared = {name: options[name] for name in options if name not in _GRAPH_SEARCH_OPTIONS}
        models["given graph"] = sb.DAG(**shared)
    return models


def _build_factor_models(
    options: dict[str, Any], priors: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    shared = {name: options[name] for name in options if name not in ("network", "network_mode")}
    variants = {"factors": shared}
    if "network" in options:
        for mode in [options["network_mode"]] if "network_mode" in options else ["fixed", "soft"]:
            variants[f"{mode} network"] = options | {"network_mode": mode, "n_factors": None}
    return {
        f"{name}{suffix}": sb.Factors(**variant, **prior)
        for name, variant in variants.items()
        for suffix, prior in priors.items()
    }
