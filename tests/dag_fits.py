"""Short `DAG` fits, and a table with every column type."""

import numpy as np
import pandas as pd

import slimbayes as sb

COLUMN_TYPES = ("binary", "ordinal", "categorical", "count", "censored")


def fit_dag(table, groups=None, **options):
    """Fit on one thread, by default with two chains."""
    options = {"chains": 2, "n_jobs": 1, "random_state": 0} | options
    return sb.DAG(**options).fit(pd.DataFrame(table), groups=groups)


def get_edges_above(model, threshold=0.5):
    probability = model.edge_probability_.stack()
    return set(probability[probability > threshold].index)


def get_finding_kinds(model):
    return {finding.kind for finding in model.check()}


def discretize(rng, predictor, column_type):
    """Return a column of `column_type` that increases with `predictor` plus standard noise."""
    latent = predictor + rng.normal(size=len(predictor))
    if column_type == "binary":
        return (latent > 0.3).astype(int)
    if column_type == "ordinal":
        return 1 + np.digitize(latent, [-1.3, -0.4, 0.5, 1.4])
    if column_type == "categorical":
        return np.array(["north", "east", "west"])[np.digitize(latent, [-0.5, 0.7])]
    if column_type == "count":
        return rng.poisson(np.exp(0.3 + 0.5 * latent))
    return np.maximum(latent, -0.8)


def simulate_mixed_table(row_count, seed=0):
    """Return a continuous `dose`, and a child of it for each other type, named by that type."""
    rng = np.random.default_rng(seed)
    dose = rng.normal(size=row_count)
    children = {column_type: discretize(rng, dose, column_type) for column_type in COLUMN_TYPES}
    return pd.DataFrame({"dose": dose, **children})
