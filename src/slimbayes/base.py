"""The base class of the estimators, and validation of their common options."""

from __future__ import annotations

import math
import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from slimbayes.data.annotations import list_obs_tables, select_obs_columns
from slimbayes.data.preprocessing import encode_dataset, prepare_dataset
from slimbayes.data.schema import Dataset, Schema
from slimbayes.exceptions import ConvergenceWarning, Finding, ModelWarning
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.mcmc.driver import Settings
from slimbayes.mcmc.parallel import limit_blas_threads
from slimbayes.mcmc.progress import open_progress_bar
from slimbayes.mcmc.signals import defer_signals
from slimbayes.numerics.arrays import Floats
from slimbayes.posterior import Posterior
from slimbayes.predictive.checks import run_checks
from slimbayes.predictive.sampling import draw_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataTree

MAX_CHAINS, MAX_DRAWS = 64, 100_000
# These findings of a posterior were already emitted before sampling, as a `DataWarning`.
_EMITTED_FINDING_KINDS = ("unmatched_targets", "idle_regulators")


class Model(BaseEstimator, ABC):
    """An estimator whose whole fitted state is one `Posterior`.

    A subclass stores its parameters in `__init__`, calls `_fit` from `fit`, and implements
    `_sample_posterior`. Plotting, storage and densities are imported on first use, to keep the
    start-up short.
    """

    #: The size limits that apply to its input: "network" or "factors".
    _kind: ClassVar[Any]

    log: bool | float
    chains: int
    draws: int | None
    n_jobs: int | None
    random_state: Any
    progress: bool | None
    posterior_: Posterior
    #: References to the `obs` tables of the training data, which `save` does not store.
    _obs_tables: Sequence[pd.DataFrame] = ()

    @abstractmethod
    def _sample_posterior(self, schema: Schema, rows: Dataset, settings: Settings) -> Posterior:
        """Sample the posterior."""

    def _fit(self, X: Any, **per_row: Any) -> Self:
        check_count("chains", self.chains, 1, MAX_CHAINS)
        if self.draws is not None:
            check_count("draws", self.draws, 2, MAX_DRAWS)
        seed = resolve_seed(self.random_state)
        with limit_blas_threads():
            schema, rows, data_findings = prepare_dataset(
                X, kind=self._kind, log=self.log, **per_row
            )
            schema, rows = self._arrange_rows(schema, rows)
            with open_progress_bar(self.progress) as report, defer_signals():
                settings = Settings(seed, self.chains, self.draws, self.n_jobs, report)
                posterior = self._sample_posterior(schema, rows, settings)
                check_findings, residuals = self._run_checks(posterior, rows)
        convergence_findings = _describe_convergence(posterior.diagnostics, self.draws)
        model_findings = [*posterior.findings, *check_findings]
        self._set_posterior(
            replace(
                posterior,
                summary=posterior.summary.assign(residuals.data_vars),
                findings=(*convergence_findings, *data_findings, *model_findings),
            )
        )
        self._obs_tables = list_obs_tables(X)
        for finding in convergence_findings:
            warnings.warn(finding.message, ConvergenceWarning, stacklevel=3)
        for finding in model_findings:
            if finding.level == "warning" and finding.kind not in _EMITTED_FINDING_KINDS:
                warnings.warn(finding.message, ModelWarning, stacklevel=3)
        return self

    def _arrange_rows(self, schema: Schema, rows: Dataset) -> tuple[Schema, Dataset]:
        """Return what `_sample_posterior` and `_run_checks` receive."""
        return schema, rows

    def _run_checks(self, posterior: Posterior, rows: Dataset) -> tuple[list[Finding], xr.Dataset]:
        return run_checks(posterior, rows, self.get_params())

    def _compute_log_density(self, rows: Dataset) -> tuple[Floats, Floats]:
        from slimbayes.predictive.density import compute_log_density

        return compute_log_density(self._fitted, rows, self.n_jobs)

    def _draw_rows(
        self, rng: np.random.Generator, n: int, do: Mapping[Hashable, Any], group: Hashable | None
    ) -> pd.DataFrame:
        return draw_rows(rng, self._fitted, n, do, group)

    def _set_posterior(self, posterior: Posterior) -> Self:
        """Set the fitted attributes from `posterior`."""
        self.posterior_ = posterior
        columns = posterior.schema.columns
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if posterior.schema.named_columns and all(isinstance(name, str) for name in columns):
            self.feature_names_in_ = columns.to_numpy(object)
        return self

    @property
    def _fitted(self) -> Posterior:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self.posterior_

    def _encode_rows(self, X: Any, **per_row: Any) -> Dataset:
        return encode_dataset(self._fitted.schema, X, **per_row)

    def _resolve_groups(self, groups: Any) -> Any:
        """Replace the name of a column of `obs`, or of the fit's groups, by its values."""
        posterior = self._fitted
        if not isinstance(groups, str) or not posterior.has_factors:
            return groups
        if list(posterior.schema.group_columns) == [groups]:
            return posterior.schema.groups[posterior.summary["row_group"].to_numpy()]
        return self._resolve_annotations([groups]).iloc[:, 0].array

    def _resolve_annotations(self, annotations: Any) -> Any:
        """Replace names of columns of `obs` by a table of them."""
        names = [annotations] if isinstance(annotations, str) else annotations
        if not isinstance(names, list | tuple) or not self._fitted.has_factors:
            return annotations
        return select_obs_columns(self._obs_tables, names, self._fitted.labels["row"])

    @property
    def column_types_(self) -> pd.Series:
        """The type of each modelled column, as given or inferred."""
        schema = self._fitted.schema
        return pd.Series(schema.column_types.tolist(), schema.names, object, "type")

    @property
    def converged_(self) -> bool:
        """Whether every reported quantity meets the convergence thresholds."""
        return self.diagnostics_.converged

    @property
    def diagnostics_(self) -> Diagnostics:
        """The convergence diagnostics that determine `converged_`."""
        return self._fitted.diagnostics

    def check(self) -> list[Finding]:
        """The findings of the checks of the data and of the fit; warnings first."""
        return sorted(self._fitted.findings, key=lambda finding: finding.level != "warning")

    def score_samples(
        self,
        X: Any,
        *,
        return_error: bool = False,
        groups: Any = None,
        interventions: Any = None,
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> Any:
        """The log posterior predictive density of each row, in the data's own units.

        Missing cells are integrated out, and intervened cells are not scored. In a network over
        time, a row is conditioned on the earlier rows of its series in `X`.

        Parameters
        ----------
        X
            Rows with the training columns, matched by name.
        return_error
            Also return the Monte Carlo standard error of each density.
        groups, interventions, times, series, covariates, layer
            As in `fit`. An argument that named columns in `fit` need not be repeated.
        """
        rows = self._encode_rows(
            X,
            groups=groups,
            interventions=interventions,
            times=times,
            series=series,
            covariates=covariates,
            layer=layer,
        )
        with defer_signals():
            density, error = self._compute_log_density(rows)
        return (density, error) if return_error else density

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        interventions: Any = None,
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> float:
        """The mean of `score_samples`.

        Parameters
        ----------
        X
            Rows with the training columns, matched by name.
        y
            Ignored.
        sample_weight
            The weight of each row in the mean; equal by default.
        groups, interventions, times, series, covariates, layer
            As in `score_samples`.
        """
        densities: Floats = self.score_samples(
            X,
            groups=groups,
            interventions=interventions,
            times=times,
            series=series,
            covariates=covariates,
            layer=layer,
        )
        if sample_weight is None:
            return float(densities.mean())
        weights = np.asarray(sample_weight, float)
        is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
        if weights.shape != densities.shape or not is_valid:
            raise ValueError(
                f"sample_weight must be {len(densities):,} finite, non-negative numbers, not all 0."
            )
        return float(np.average(densities, weights=weights))

    def get_metadata_routing(self) -> Any:
        """The metadata requests; `score` and `transform` default to those of `fit`."""
        routing = super().get_metadata_routing()
        for method in (routing.score, routing.transform):
            for name, alias in routing.fit.requests.items():
                if name in method.requests and method.requests[name] is None:
                    method.add_request(param=name, alias=alias)
        return routing

    def sample(
        self,
        n: int = 1,
        *,
        do: Mapping[Hashable, float] | None = None,
        group: Hashable | None = None,
        random_state: Any = None,
    ) -> pd.DataFrame:
        """Draw new rows from the posterior predictive distribution.

        Parameters
        ----------
        n
            The number of rows. With lags, they are consecutive steps of one new series.
        do
            {variable: value} in the data's units. These are hard interventions: they ignore
            their parents, and still affect their children.
        group
            The group to draw from. By default, groups are drawn with their training frequencies.
        random_state
            The seed; by default the estimator's own.
        """
        check_count("n", n, 1, np.inf)
        seed = resolve_seed(self.random_state if random_state is None else random_state)
        return self._draw_rows(np.random.default_rng(seed), n, do or {}, group)

    def plot(self, kind: str | None = None, *, ax: Axes | None = None, **options: Any) -> Any:
        """Draw one figure of the fit with Matplotlib, and return its axes.

        Parameters
        ----------
        kind
            By default the main figure. For networks: "network", "probability", "mechanisms",
            "weights", "effects", "precision", "confounding". For factors: "loadings",
            "top_loadings", "variance", "variance_by_view", "correlation", "associations", "scores",
            "scores_by_group", "trajectories". For all: "shifts", "traces", "residuals",
            "residual_pairs". For a `DAG` with groups: "groups".
        ax
            The axes to draw on: one, or one for each panel. By default, a new figure.
        **options
            Such as `min_probability`, `variables`, `factors`, `top`, `groups` and `reference`.
            docs/results.md lists those of each kind.
        """
        from slimbayes.plotting.plots import plot

        if "groups" in options:
            options["groups"] = self._resolve_groups(options["groups"])
        if "annotations" in options:
            options["annotations"] = self._resolve_annotations(options["annotations"])
        return plot(self._fitted, kind, ax, **options)

    def report(
        self,
        path: str | PathLike[str],
        *,
        groups: Any = None,
        reference: Any = None,
        annotations: Any = None,
    ) -> None:
        """Write one self-contained HTML page about the fit to `path`.

        `groups`, a label for each training row or the name of a column of `obs`, colours the
        scores without entering the fit. `reference`, as in `against`, adds a comparison with known
        edges. `annotations`, as in `associate_factors`, adds their correlations with the factors.
        """
        from slimbayes.plotting.report import write_report

        name, params = type(self).__name__, self.get_params()
        groups, annotations = self._resolve_groups(groups), self._resolve_annotations(annotations)
        write_report(path, self._fitted, name, params, groups, reference, annotations=annotations)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to `path` as netCDF, for `slimbayes.load`."""
        from slimbayes.io.netcdf import write_fit

        write_fit(path, self._fitted, type(self).__name__, self.get_params())

    def to_datatree(self) -> DataTree:
        """The draws as ArviZ reads them, under the user's names and units."""
        from slimbayes.io.export import to_datatree

        return to_datatree(self._fitted)

    def to_anndata(self, adata: Any, key: str = "slimbayes") -> None:
        """Write the results under `key` into `obsm`, `varm` and `varp` of `adata`.

        `adata` is an AnnData or a MuData.
        """
        from slimbayes.io.export import annotate_anndata

        annotate_anndata(adata, self._fitted, key)

    def __str__(self) -> str:
        if not self.__sklearn_is_fitted__():
            return repr(self)
        from slimbayes.plotting.summary import format_text_summary

        return format_text_summary(self.posterior_, type(self).__name__)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return dict(super()._repr_mimebundle_(**options))
        from slimbayes.plotting.summary import format_html_summary

        return {
            "text/plain": str(self),
            "text/html": format_html_summary(self.posterior_, type(self).__name__),
        }

    def __sklearn_is_fitted__(self) -> bool:
        return "posterior_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def check_count(name: str, value: Any, minimum: float, maximum: float) -> None:
    """Raise ValueError unless `value` is an integer from `minimum` to `maximum`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        bounds = f"from {minimum} to {maximum:,}" if maximum < np.inf else f"of {minimum} or more"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def resolve_seed(random_state: Any) -> int:
    """Return an integer seed that reproduces the run, for any valid `random_state`."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    check_count("random_state", random_state, 0, 2**63 - 1)
    return int(random_state)


def _describe_convergence(diagnostics: Diagnostics, requested_draws: int | None) -> list[Finding]:
    if diagnostics.converged:
        return []
    if diagnostics.partial:
        message = f"Sampling was interrupted, so this fit is partial ({diagnostics})."
        return [Finding("partial", f"{message} Fit again for a complete one.")]
    current_draws = requested_draws or diagnostics.equivalent_draws
    growth = 4 if requested_draws else 2
    advised_draws = min(max(1000 * math.ceil(growth * current_draws / 1000), 2000), MAX_DRAWS)
    advice = "Treat the results as approximate"
    if advised_draws > current_draws and not diagnostics.disagreement:
        advice += f", or sample for longer with draws={advised_draws} (--draws)"
    sentences = f"The chains have not converged ({diagnostics}).", diagnostics.disagreement, advice
    return [Finding("not_converged", " ".join(filter(None, sentences)) + ".")]
