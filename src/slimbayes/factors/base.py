"""Result accessors shared by every model with factors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from slimbayes.base import check_choice
from slimbayes.data.labels import format_labels
from slimbayes.factors import summaries
from slimbayes.factors.view_variance import compute_view_variance
from slimbayes.gp.process import GP_PRIORS
from slimbayes.likelihoods.mixture_table import FAMILIES
from slimbayes.posterior import Posterior


class FactorResults:
    """Mixin with the factor tables of a `Model` whose posterior has loadings."""

    if TYPE_CHECKING:

        @property
        def _fitted(self) -> Posterior: ...

        def _resolve_annotations(self, annotations: Any) -> Any: ...

    @property
    def loadings_(self) -> pd.DataFrame:
        """Variables x factors: a variable's mean change for one standard deviation of a factor."""
        return summaries.get_mean_loadings(self._fitted)

    @property
    def loading_probability_(self) -> pd.DataFrame:
        """Variables x factors: the probability that the loading is not zero."""
        return summaries.get_loading_probability(self._fitted)

    @property
    def scores_(self) -> pd.DataFrame:
        """Rows x factors: posterior means of scores that have mean 0 and variance 1."""
        return summaries.get_scores(self._fitted)

    @property
    def score_sd_(self) -> pd.DataFrame:
        """Rows x factors: the posterior standard deviation of each score."""
        return summaries.get_score_sd(self._fitted)

    @property
    def variance_explained_(self) -> pd.DataFrame:
        """Variables x factors: fractions of each variable's variance, which sum to at most 1.

        ``.sum(axis=1)`` gives the total per variable, and ``.mean()`` the mean per factor.
        """
        return summaries.compute_variance_explained(self._fitted)

    def loadings(self, min_probability: float = 0.5, level: float = 0.9) -> pd.DataFrame:
        """List the links from factors to variables, by factor, probability and magnitude.

        Parameters
        ----------
        min_probability
            Links that are less probable are left out.
        level
            The probability mass of the intervals.

        Returns
        -------
        DataFrame
            ``source`` (factor), ``target`` (variable), ``probability``, and ``weight``, ``lower``
            and ``upper``, which are in the data's units and given that the link exists.
        """
        return summaries.build_loading_table(self._fitted, min_probability, level)

    def factors(self) -> pd.DataFrame:
        """Describe each factor in one row.

        Returns
        -------
        DataFrame
            ``variance_explained``, the mean over the variables; ``n_loadings``, the links with a
            probability of 0.5 or more; ``from_data``, the fraction of the scores' variance that the
            data determine. `Factors` adds ``stability``, the smallest cosine between the loadings
            of two independent chains, and ``rhat``, the largest R-hat of its loadings and scores.
        """
        return summaries.build_factor_table(self._fitted)

    def trajectories(
        self, times: Any = None, series: Any = None, level: float = 0.9
    ) -> pd.DataFrame:
        """The mean and the interval of each smooth factor, on the scale of `scores_`.

        Parameters
        ----------
        times
            Any times; by default a grid over the training range.
        series
            The series to include; by default all.
        level
            The probability mass of the intervals.
        """
        from slimbayes.factors.trajectories import build_trajectory_table

        return build_trajectory_table(self._fitted, times, series, level)

    @property
    def length_scales_(self) -> pd.DataFrame:
        """The length scale of each smooth factor, in the units of `times`."""
        from slimbayes.factors.trajectories import build_length_scale_table

        if "curve" not in self._fitted.draws:
            raise AttributeError("Only a fit with prior='gp' or 'tp' has length_scales_.")
        return build_length_scale_table(self._fitted)

    @property
    def variance_explained_by_view_(self) -> pd.DataFrame:
        """Views x factors: the mean of `variance_explained_` over each view's variables."""
        if self._fitted.schema.views.empty:
            raise AttributeError("Only a fit to views has variance_explained_by_view_.")
        return compute_view_variance(self._fitted)

    def associate_factors(self, table: Any, level: float = 0.9) -> pd.DataFrame:
        """Correlate each factor's scores with each column of `table`; strongest first.

        Parameters
        ----------
        table
            Annotations of the training rows, matched by label: a table, a Series, AnnData or
            MuData, or names of columns of the training data's `obs`. Cells may be missing.
        level
            The coverage of the confidence intervals.

        Returns
        -------
        DataFrame
            factor, variable, level, correlation, lower, upper, q_value, n_rows. A categorical
            column has a row for each level against the others. `q_value` is the false discovery
            rate over the whole table.
        """
        from slimbayes.factors.associations import build_association_table

        return build_association_table(self._fitted, self._resolve_annotations(table), level)


def check_prior(prior: str, kernel: str, times: Any, series: Any) -> None:
    """Raise ValueError if `prior` is unknown, or would ignore `kernel`, `times` or `series`."""
    check_choice("prior", prior, (*FAMILIES, *GP_PRIORS))
    given = {"times": times is not None, "series": series is not None}
    given["kernel"] = kernel != "rbf"
    if prior not in GP_PRIORS and any(given.values()):
        unused = format_labels(name for name in given if given[name])
        raise ValueError(
            f"prior={prior!r} treats the rows as independent and would ignore {unused}. "
            "Use prior='gp' or 'tp' (--prior gp) for factors that are smooth in time."
        )
