"""The tables, report and summary that a command outputs for a fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.cli.estimates import (
    build_adjustment_table,
    build_estimate_table,
    describe_estimates,
    resolve_effects,
)
from slimbayes.cli.experiments import resolve_candidates, resolve_compared_groups
from slimbayes.cli.messages import print_message
from slimbayes.cli.options import (
    EffectOptions,
    ExperimentOutputOptions,
    HorizonOptions,
    SummaryOptions,
)
from slimbayes.cli.output_directory import FIT, REPORT, OutputDirectory
from slimbayes.cli.tables import print_table, write_csv
from slimbayes.dag.reference import build_reference_matrix
from slimbayes.data.column_types import CATEGORICAL, ORDINAL
from slimbayes.data.schema import Schema
from slimbayes.plotting.summary import build_overview


@dataclass(frozen=True)
class Results:
    """The outputs of a model. Their names are known before it is fitted."""

    model: Any
    options: SummaryOptions
    has_groups: bool = False
    has_effects: bool = False
    reference: pd.DataFrame | None = None
    color_labels: Any = None
    effect_options: EffectOptions = field(default_factory=EffectOptions)
    has_associations: bool = False
    associated: pd.DataFrame | None = None
    horizons: HorizonOptions = field(default_factory=HorizonOptions)
    experiments: ExperimentOutputOptions = field(default_factory=ExperimentOutputOptions)
    #: The table and its per-row arguments, which a forecast continues.
    history: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_network(self) -> bool:
        """Whether a flag names variables of a network."""
        has_effects = self.effect_options != EffectOptions()
        return (
            self.reference is not None
            or has_effects
            or self.experiments != ExperimentOutputOptions()
        )

    def validate(self, schema: Schema) -> None:
        """Raise ValueError unless the flags that name variables agree with `schema`."""
        if self.reference is not None:
            build_reference_matrix(schema, self.reference)
        resolve_effects(self.effect_options, schema)
        resolve_compared_groups(self.experiments, schema)
        resolve_candidates(self.experiments, schema)

    @property
    def file_names(self) -> list[str]:
        """Before the fit, these include the files that depend on the column types and views."""
        return [*self._get_table_builders(), REPORT, FIT]

    def print_and_write(
        self, directory: OutputDirectory | None, file_names: list[str] | None = None
    ) -> None:
        """Print the main table and the summary, then write the files even if printing failed.

        `file_names` selects files of a saved fit; an unknown name is that of the report.
        """
        builders = {name: cache(build) for name, build in self._get_table_builders().items()}
        writers: dict[str, Callable[[Path], None]] = {
            name: partial(_write_table, build) for name, build in builders.items()
        }
        writers |= {REPORT: self._write_report, FIT: self.model.save}
        try:
            print_table(next(iter(builders.values()))())
            self._print_summary()
        finally:
            if directory is not None:
                directory.write(
                    {name: writers.get(name, self._write_report) for name in file_names or writers},
                    is_partial=file_names is None and self.model.diagnostics_.partial,
                )

    def _get_table_builders(self) -> dict[str, Callable[[], pd.DataFrame]]:
        """Return {file name: function that builds the table}, with the main table first."""
        model, level = self.model, self.options.level
        thresholds = {"min_probability": self.options.min_probability, "level": level}
        has_edges, has_factors = hasattr(model, "edges"), hasattr(model, "loadings")
        has_gp_prior = hasattr(model, "prior") and _is_gp_prior(model.prior)
        has_estimates = bool(self.effect_options.effect)
        tables: dict[str, tuple[bool, Callable[[], pd.DataFrame]]] = {
            "estimates": (has_estimates, lambda: self._estimates),
            "effects": (self.has_effects, lambda: model.effects(**thresholds)),
            "edges": (has_edges, lambda: model.edges(**thresholds)),
            "level_weights": (
                has_edges and self._may_have_levels(),
                lambda: model.level_weights(**thresholds),
            ),
            "responses": (
                self.horizons.responses is not None,
                lambda: model.compute_impulse_response(self.horizons.responses, **thresholds),
            ),
            "forecast": (
                self.horizons.forecast is not None,
                lambda: model.forecast(n_steps=self.horizons.forecast, level=level, **self.history),
            ),
            "adjustment_sets": (has_estimates, lambda: self._adjustment_sets),
            "shifts": (has_edges and self.has_groups, lambda: model.shifts(**thresholds)),
            "group_comparison": (
                self.experiments.compare_groups is not None,
                lambda: model.compare_groups(*self._compared_groups, **thresholds),
            ),
            "experiments": (
                self.experiments.suggest_experiments or bool(self.experiments.manipulable),
                lambda: model.suggest_experiments(self._candidates),
            ),
            "reference": (self.reference is not None, lambda: self._compare_with_reference().edges),
            "orders": (getattr(model, "search", None) == "factor", self._build_order_table),
            "confounding": (has_edges and has_factors, self._build_confounding_table),
            "loadings": (has_factors, lambda: _split_views(model, model.loadings(**thresholds))),
            "scores": (has_factors, lambda: _reset_index(model.scores_, "row")),
            "factors": (has_factors, lambda: _reset_index(model.factors(), "factor")),
            "factor_correlation": (
                hasattr(type(model), "factor_correlation_")
                and self._may_have_summary("score_correlation"),
                lambda: _reset_index(model.factor_correlation_, "factor"),
            ),
            "variance_by_view": (
                has_factors and not has_edges and self._may_have_views(),
                lambda: _reset_index(model.variance_explained_by_view_, "view"),
            ),
            "associations": (
                self.has_associations,
                lambda: model.associate_factors(self._label_annotations(), level),
            ),
            "links": (
                getattr(model, "network", None) is not None,
                lambda: _split_views(model, model.network_links(level)),
            ),
            "trajectories": (has_gp_prior, lambda: model.trajectories(level=level)),
            "length_scales": (has_gp_prior, lambda: _reset_index(model.length_scales_, "factor")),
        }
        return {f"{name}.csv": build for name, (applies, build) in tables.items() if applies}

    def _may_have_levels(self) -> bool:
        if not hasattr(self.model, "posterior_"):
            return True
        return bool(self.model.column_types_.isin([ORDINAL, CATEGORICAL]).any())

    def _may_have_summary(self, variable: str) -> bool:
        return not hasattr(self.model, "posterior_") or variable in self.model.posterior_.summary

    def _may_have_views(self) -> bool:
        return not hasattr(self.model, "posterior_") or len(self.model.posterior_.schema.views) > 0

    def _label_annotations(self) -> pd.DataFrame | None:
        if self.associated is None:
            return None
        return self.associated.set_axis(self.model.posterior_.labels["row"])

    @property
    def _compared_groups(self) -> Any:
        return resolve_compared_groups(self.experiments, self.model.posterior_.schema)

    @property
    def _candidates(self) -> list[Any] | None:
        return resolve_candidates(self.experiments, self.model.posterior_.schema)

    @cached_property
    def _estimates(self) -> pd.DataFrame:
        requests = resolve_effects(self.effect_options, self.model.posterior_.schema)
        return build_estimate_table(self.model, requests, self.options.level)

    @cached_property
    def _adjustment_sets(self) -> pd.DataFrame:
        requests = resolve_effects(self.effect_options, self.model.posterior_.schema)
        return build_adjustment_table(self.model, requests)

    def _write_report(self, path: Path) -> None:
        from slimbayes.plotting.report import write_report  # Matplotlib is slow to import.

        write_report(
            path,
            self.model.posterior_,
            type(self.model).__name__,
            self.model.get_params(),
            groups=self.color_labels,
            reference=self.reference,
            estimates=self._estimates if self.effect_options.effect else None,
            annotations=self._label_annotations(),
            compared_groups=self._compared_groups,
            candidates=self._candidates,
        )

    def _compare_with_reference(self) -> Any:
        return self.model.against(self.reference, self.options.min_probability)

    def _build_order_table(self) -> pd.DataFrame:
        orders = self.model.candidate_orders_
        return orders.assign(order=[",".join(map(str, order)) for order in orders["order"]])

    def _build_confounding_table(self) -> pd.DataFrame:
        matrix = self.model.confounding_probability_
        probability = matrix.to_numpy()
        first, second = np.nonzero(np.triu(probability >= self.options.min_probability, 1))
        pairs = {"first": matrix.index[first], "second": matrix.columns[second]}
        table = pd.DataFrame({**pairs, "probability": probability[first, second]})
        return table.sort_values("probability", ascending=False, kind="stable")

    def _print_summary(self) -> None:
        overview = build_overview(
            self.model.posterior_, type(self.model).__name__, self._candidates
        )
        print_message(f"{overview.title}; seed {self.model.posterior_.seed}.")
        for sentence in (overview.finding, *overview.details, *overview.model):
            print_message(sentence)
        if self.effect_options.effect:
            for sentence in describe_estimates(self._estimates, self._adjustment_sets):
                print_message(sentence)
        if self.reference is not None:
            print_message(repr(self._compare_with_reference()))
        print_message(overview.reliability)
        for finding in self.model.check():
            if finding.message not in overview.reliability:
                print_message(finding.message, finding.level)


def _is_gp_prior(prior: str) -> bool:
    from slimbayes.gp.process import GP_PRIORS  # `dag` does not need the kernels that it imports.

    return prior in GP_PRIORS


def _write_table(build: Callable[[], pd.DataFrame], path: Path) -> None:
    write_csv(build(), path)


def _split_views(model: Any, links: pd.DataFrame) -> pd.DataFrame:
    """Replace targets that are (view, name) by their names, and add a last column of views."""
    if model.posterior_.schema.views.empty:
        return links
    targets = links["target"].tolist()
    return links.assign(target=[name for _, name in targets], view=[view for view, _ in targets])


def _reset_index(table: pd.DataFrame, default: str) -> pd.DataFrame:
    """Move the index to columns of strings, so that numeric labels are not rounded."""
    names = [name or default for name in table.index.names]
    return table.rename(index=str).reset_index(names=names, allow_duplicates=True)
