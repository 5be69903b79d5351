"""The variance that each factor explains in each view."""

from __future__ import annotations

import pandas as pd

from slimbayes.factors.summaries import compute_variance_explained
from slimbayes.posterior import Posterior


def compute_view_variance(posterior: Posterior) -> pd.DataFrame:
    """Return (views, factors): the fraction explained, averaged over each view's variables."""
    schema = posterior.schema
    by_variable = compute_variance_explained(posterior)
    return by_variable.groupby(schema.variable_view).mean().set_axis(schema.views)
