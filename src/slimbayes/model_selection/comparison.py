"""Model comparison by cross-validated log predictive density."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.base import clone

from slimbayes.base import Model, resolve_seed
from slimbayes.data.labels import find_indices, format_label, format_labels, has_views
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.data.schema import Dataset, Schema
from slimbayes.data.splitting import SplittableTable, create_splittable_table
from slimbayes.exceptions import ConvergenceWarning, DataWarning, ModelWarning
from slimbayes.gp.process import GP_PRIORS
from slimbayes.mcmc.parallel import run_tasks
from slimbayes.mcmc.progress import ProgressCounter, open_progress_bar
from slimbayes.model_selection.folds import NOT_HELD_OUT, Folds
from slimbayes.model_selection.measures import resolve_column_types
from slimbayes.model_selection.ranking import Comparison, HeldOutScores, rank_models
from slimbayes.model_selection.time_arguments import list_time_arguments, number_steps, select_folds
from slimbayes.numerics.arrays import Floats, Mask


def compare(
    models: Mapping[Hashable, Model],
    X: Any,
    cv: int | float = 5,
    *,
    column_types: Any = None,
    groups: Any = None,
    interventions: Any = None,
    times: Any = None,
    series: Any = None,
    covariates: Any = None,
    layer: str | None = None,
    n_jobs: int | None = -1,
    random_state: Any = 0,
    progress: bool | None = None,
) -> Comparison:
    """Rank models by their log predictive density on held-out rows.

    All models use the same folds, and are refitted on the training rows of each fold. A `DAG` is
    fitted with confounding="none", since hidden causes are what the other models stand for.

    Parameters
    ----------
    models
        {name: estimator}. They are cloned, not modified.
    X
        Rows x variables.
    cv
        The number of folds, or the fraction of rows to hold out once, such as 0.2.
    column_types
        As for the estimators, and shared by all of them. Types are inferred once, from the whole
        table. A model that cannot take a column is not scored, and its status says why.
    groups, interventions, times, series, layer
        As in `fit`; each model gets those that it uses. With `times`, all rows of a time point
        are held out together. If a model has a `max_lag`, blocks of time are held out, and it
        predicts each row from the rows before it. With `series` and no smooth prior, whole series
        are held out, unless they are few and have lags. No model is scored on an intervened cell.
    covariates
        As in `fit`. Every model must take them, since the scores are conditional on them.
    n_jobs
        Fits that run at once. It never changes the result.
    random_state
        Seeds the folds, and any model that has no seed of its own.
    progress
        Whether to show a progress bar; by default on a terminal and in a notebook.

    Returns
    -------
    DataFrame
        One row a model, best first, and a sentence in ``.verdict``. ``elpd`` is the log density
        summed over held-out rows, in the data's units, with its standard error ``se`` and Monte
        Carlo error ``mc_error``. ``diff`` is the difference from the top score, and ``diff_se``
        its paired standard error. Models within two of those are ``tied``, the top one included,
        unless only outlier rows make ``diff_se`` that large. The most restricted of the tied
        models comes first. ``status`` is ``"ok"``, or describes the failure.
    """
    _check_models(models)
    seed = resolve_seed(random_state)
    per_row = {"groups": groups, "interventions": interventions, "times": times, "series": series}
    per_row["covariates"] = covariates
    for name, model in models.items():
        if covariates is not None and "covariates" not in inspect.signature(model.fit).parameters:
            raise ValueError(
                f"{format_label(name)} takes no covariates, so its score would differ."
            )
    table = create_splittable_table(X, layer=layer, column_types=column_types, **per_row)
    table, schema, rows, is_intervened = _validate_table(table, models, column_types)
    has_times, (table, rows) = times is not None, number_steps(models.values(), table, rows)
    folds = select_folds(np.random.default_rng(seed), models.values(), table, rows, cv)
    types = resolve_column_types(models, table, schema)
    candidates = [
        _Candidate(
            _clone_for_folds(model, seed, types[name]),
            _select_model_inputs(model, table, is_intervened, has_times),
        )
        for name, model in models.items()
    ]
    tasks = list(product(candidates, range(folds.count)))
    with warnings.catch_warnings(), open_progress_bar(progress) as report:
        # Data warnings were emitted for the whole table, and `status` reports convergence.
        for category in (DataWarning, ConvergenceWarning, ModelWarning):
            warnings.simplefilter("ignore", category)
        counter = ProgressCounter(
            lambda count: report(f"Comparing ({count} of {len(tasks)} fits)", count / len(tasks))
        )
        counter.advance(0)
        scores = run_tasks(partial(_score_fold, folds, counter), tasks, n_jobs)
    scores = _reject_incomplete_scores(scores, folds.count)
    results = {
        name: _combine_folds(
            scores[index * folds.count : (index + 1) * folds.count],
            folds,
            _compute_complexity(model),
        )
        for index, (name, model) in enumerate(models.items())
    }
    if all(np.isnan(result.density).any() for result in results.values()):
        reasons = " ".join(
            f"{format_label(name)} {result.status}" for name, result in results.items()
        )
        raise ValueError(f"No model could be scored. {reasons}")
    ranking = rank_models(results, folds.unit[folds.fold != NOT_HELD_OUT])
    ranking.attrs["settings"] = {
        "cv": cv,
        "seed": seed,
        "held out": f"{len(np.unique(folds.unit[folds.fold != NOT_HELD_OUT])):,} {folds.unit_name}",
        **{f"model {name}": _describe_model(model) for name, model in models.items()},
    }
    return ranking


@dataclass(frozen=True)
class _Candidate:
    model: Any
    table: SplittableTable


@dataclass(frozen=True)
class _FoldScores:
    """The scores of one model on one fold."""

    density: Floats
    error: Floats
    converged: bool = True
    failure: str = ""
    columns: frozenset[Any] = frozenset()


def _check_models(models: Any) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError(
            "Give the models with their names, such as {'dag': DAG(), 'factors': Factors()}."
        )
    for name, model in models.items():
        if not isinstance(model, Model):
            raise ValueError(
                f"{format_label(name)} is {model!r}, not a DAG(), Factors() or Hybrid()."
            )


def _validate_table(
    table: SplittableTable, models: Mapping[Hashable, Model], column_types: Any
) -> tuple[SplittableTable, Schema, Dataset, Mask]:
    """Validate the table before any fit; return it, its encoding and the intervention mask.

    Outlier cells, which every fit excludes, are masked: their scores would dominate the sum.
    """
    logs = {(model.log is False, model.log is True, model.log) for model in models.values()}
    log = logs.pop()[2] if len(logs) == 1 else False
    options = {"log": log, "column_types": column_types, "allow_categorical": True}
    schema, rows, _ = prepare_dataset(table.frame, kind="factors", **options, **table.per_row)
    is_missing, is_intervened = np.zeros((2, *table.frame.shape), bool)
    modelled = find_indices(table.frame.columns, schema.names)
    is_missing[:, modelled], is_intervened[:, modelled] = np.isnan(rows.values), rows.intervened
    return _mask_cells(table, is_missing), schema, rows, is_intervened


def _mask_cells(table: SplittableTable, cells: Mask) -> SplittableTable:
    return replace(table, frame=table.frame.mask(cells)) if cells.any() else table


def _select_model_inputs(
    model: Any, table: SplittableTable, is_intervened: Mask, has_times: bool
) -> SplittableTable:
    """Return the table with only the per-row arguments that `model` uses."""
    arguments = set(inspect.signature(model.fit).parameters)
    arguments -= {"times", "series"} - list_time_arguments(model, has_times)
    if "interventions" not in arguments:
        table = _mask_cells(
            table, is_intervened
        )  # The model has no edges along which they could act.
    return replace(
        table, per_row={key: table.per_row[key] for key in table.per_row if key in arguments}
    )


def _clone_for_folds(model: Model, seed: int, column_types: dict[Any, str]) -> Model:
    """Clone with fixed types and an integer seed; parallel folds must not share a generator."""
    model_seed = seed if model.random_state is None else resolve_seed(clone(model).random_state)
    seeded: Model = clone(model).set_params(random_state=model_seed, progress=False)
    if "column_types" in seeded.get_params():
        seeded.set_params(column_types=column_types)
    if "confounding" in seeded.get_params():
        seeded.set_params(confounding="none")
    return seeded


def _score_fold(
    folds: Folds, counter: ProgressCounter, task: tuple[_Candidate, int]
) -> _FoldScores:
    candidate, fold = task
    train, train_rows = candidate.table.select_rows(np.flatnonzero(folds.fold != fold))
    test, test_rows = candidate.table.select_rows(np.flatnonzero(folds.fold == fold))
    try:
        fit = clone(candidate.model).fit(train, **train_rows)
        if fit.posterior_.has_time_model and folds.unit_name != "series":
            # The held-out rows are conditioned on the training rows that precede them.
            frame, per_row = candidate.table.select_rows(np.arange(len(folds.fold)))
            scores = fit.score_samples(frame, return_error=True, **per_row)
            density, error = (each[folds.fold == fold] for each in scores)
        else:
            density, error = fit.score_samples(test, return_error=True, **test_rows)
        if not np.isfinite(density).all():
            raise ValueError("Some held-out rows have no finite density.")
        names = fit.posterior_.schema.names
        if has_views(names) and not has_views(train.columns):
            names = names.get_level_values(1)
        columns = frozenset(train.columns[find_indices(train.columns, names)])
        return _FoldScores(density, error, fit.converged_, columns=columns)
    except CancelledError:
        raise
    except Exception as exception:  # Reported in `status`; the other models continue.
        kind = "" if isinstance(exception, ValueError) else f"{type(exception).__name__}: "
        missing = np.full(len(test), np.nan)
        return _FoldScores(missing, missing, failure=f"failed: {kind}{exception}")
    finally:
        counter.advance()


def _reject_incomplete_scores(scores: list[_FoldScores], fold_count: int) -> list[_FoldScores]:
    """Mark as failed each fit that left out a column that another model scored in that fold."""
    checked = []
    for index, score in enumerate(scores):
        same_fold = scores[index % fold_count :: fold_count]
        omitted = frozenset().union(*(each.columns for each in same_fold)) - score.columns
        if omitted and not score.failure:
            failure = (
                f"failed: It does not model {format_labels(sorted(omitted, key=str))}, unlike the "
                "other models. Leave such columns out (--ignore)."
            )
            score = replace(score, density=np.full(len(score.density), np.nan), failure=failure)
        checked.append(score)
    return checked


def _combine_folds(
    scores: list[_FoldScores], folds: Folds, complexity: tuple[int, ...]
) -> HeldOutScores:
    fold = folds.fold[folds.fold != NOT_HELD_OUT]
    density, error = np.empty((2, len(fold)))
    for index, score in enumerate(scores):
        density[fold == index], error[fold == index] = score.density, score.error
    not_converged_count = sum(not score.converged for score in scores)
    status = (
        f"not converged in {not_converged_count} of {len(scores)} folds"
        if not_converged_count
        else "ok"
    )
    status = next((score.failure for score in scores if score.failure), status)
    return HeldOutScores(density, error, status, complexity)


def _compute_complexity(model: Model) -> tuple[int, ...]:
    """Return the sort key, which is the same for a default `DAG` and `Factors`."""
    options = model.get_params()
    is_fixed = options.get("structure") is not None or options.get("network_mode") in (
        "fixed",
        "weighted",
        "perturbation",
    )
    is_constrained = any(options.get(name) is not None for name in ("order", "tiers", "network"))
    prior = options.get("prior")
    return (
        not is_fixed,
        "n_hidden" in options,
        not is_constrained,
        options.get("max_lag") or 0,
        options.get("mechanism") != "linear",
        GP_PRIORS.index(prior) if prior in GP_PRIORS else -1,
    )


def _describe_model(model: Model) -> str:
    """Return `repr(model)` with tables and lists abbreviated."""
    defaults = type(model)().get_params()
    formatted = {
        name: repr(value) if isinstance(value, str | int | float) else "..."
        for name, value in model.get_params().items()
        if value is not None and not (np.isscalar(value) and value == defaults[name])
    }
    return (
        f"{type(model).__name__}({', '.join(f'{name}={text}' for name, text in formatted.items())})"
    )
