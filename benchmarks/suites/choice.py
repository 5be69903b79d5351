"""How often `compare` ranks the data-generating model first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import slimbayes as sb
from benchmarks.suite import Options, Row, Suite


def _count_selections(
    truth: str, compare_models: Callable[[int], pd.DataFrame], options: Options
) -> Row:
    tables = [compare_models(seed) for seed in options.get_seeds(5)]
    return {
        "problems": len(tables),
        "right model first": sum(table.index[0] == truth for table in tables),
        "tied": sum(table["tied"].all() for table in tables),
    }


def _compare_priors(smooth: bool, seed: int) -> pd.DataFrame:
    problem = sb.simulate.smooth_factors(20, 60, 2, random_state=seed)
    times = problem.times if smooth else np.random.default_rng(seed).permutation(problem.times)
    models = {
        "smooth": sb.Factors(3, prior="gp", random_state=0),
        "independent": sb.Factors(3, random_state=0),
    }
    return sb.compare(models, problem.data, times=times, progress=False)


CHOICE = Suite(
    "Smooth against independent factors on 20 variables x 60 times, by 5-fold `compare`. For"
    " independent factors, the times are shuffled.",
    ["problems", "right model first", "tied"],
    {
        "smooth": partial(_count_selections, "smooth", partial(_compare_priors, True)),
        "independent": partial(_count_selections, "independent", partial(_compare_priors, False)),
    },
)
