"""The score test of the graph score, against a fit of each family from its rows."""

import numpy as np
import pytest

from slimbayes.dag.local_score import score_family
from slimbayes.dag.network_data import build_network_data
from slimbayes.dag.score_cache import create_local_score, get_family_fit
from slimbayes.dag.screening import fill_score_test_gains
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.likelihoods.mixture_table import load_mixture_table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_design(values, **per_row):
    schema, rows, _ = prepare_dataset(values, kind="network", **per_row)
    no_constraints = np.where(np.eye(values.shape[1]), 0, np.nan)
    return build_network_data(rows, schema.binary, schema.is_discrete, no_constraints).design


def compute_score_test_gains(design, family):
    local_score, none = (
        create_local_score(design, load_mixture_table(family)),
        np.zeros(0, np.int64),
    )
    coef, gains = np.empty(1), np.empty(len(design.kind))
    _, sd, mixture_index = get_family_fit(local_score, 0, none, coef)
    fill_score_test_gains(design, local_score.mixtures, 0, none, coef, sd, mixture_index, gains)
    return gains[1:]


def test_score_test_detects_a_weak_edge_that_least_squares_misses(rng):
    others = rng.normal(size=(4000, 3))
    child = rng.standard_t(2.5, size=4000) + others @ [0.09, 0.06, 0]
    design = build_design(np.column_stack([child, others]))
    local_score = create_local_score(design, load_mixture_table("adaptive"))
    alone = score_family(local_score, 0, np.zeros(0, np.int64))
    gains = np.array(
        [score_family(local_score, 0, np.array([parent])) - alone for parent in (1, 2, 3)]
    )
    assert compute_score_test_gains(design, "adaptive") == pytest.approx(gains, abs=1.5, rel=0.15)
    assert compute_score_test_gains(design, "gaussian")[0] < 0.7 * gains[0]
