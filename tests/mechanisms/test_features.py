import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from slimbayes.mechanisms.features import INDICATOR_HEIGHT, fit_feature_map


@st.composite
def columns(draw):
    """A standardised column, possibly skewed, heavy-tailed or rounded."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    family = draw(st.sampled_from(["normal", "uniform", "exponential", "lognormal", "laplace"]))
    values = stats.zscore(getattr(rng, family)(size=draw(st.integers(30, 400))))
    return stats.zscore(values.round(draw(st.sampled_from([0, 1, 8]))))


def fit_splines(values):
    return fit_feature_map(values[None], np.ones(1, bool), np.zeros(1, np.int64))


@given(columns(), st.sampled_from([0, -1]))
def test_smooth_features_extrapolate_linearly_and_bounded_ones_are_constant(values, end):
    feature_map = fit_splines(values)
    points = feature_map.knots[0, end] + (1 if end else -1) * np.array([0.0, 1, 5, 20])
    features = feature_map.compute_features(points[None]).astype(float)
    slopes = np.diff(features[feature_map.get_smooth_indices(0)]) / np.diff(points)
    np.testing.assert_allclose(slopes, slopes[:, [0, 0, 0]], rtol=1e-3, atol=1e-4)
    assert np.ptp(features[feature_map.get_bounded_indices(0)], axis=1).max() == 0


@given(columns())
def test_smooth_features_are_orthogonal_to_the_line_and_have_total_variance_1(values):
    feature_map = fit_splines(values)
    features = feature_map.compute_features(values[None]).astype(float)
    smooth = features[feature_map.get_smooth_indices(0)]
    np.testing.assert_allclose(features[:2], [np.ones(len(values)), values], atol=1e-6)
    np.testing.assert_allclose(smooth @ features[:2].T / len(values), 0, atol=1e-4)
    variance = smooth.var(axis=1)
    assert variance.sum() == pytest.approx(1, abs=0.01)
    assert (np.diff(variance) < 1e-6).all()


@given(columns())
def test_row_order_and_missing_cells_do_not_change_the_features(values):
    shuffled = np.random.default_rng(0).permutation(np.append(values, [np.nan] * 5))
    feature_map = fit_splines(shuffled)
    expected = fit_splines(values).compute_features(values[None])
    np.testing.assert_array_equal(feature_map.compute_features(values[None]), expected)
    assert np.isnan(feature_map.compute_features(np.array([[np.nan]]))[1:]).all()


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_categorical_source_has_one_indicator_for_each_level(codes):
    column = np.array([codes], float)
    feature_map = fit_feature_map(column, np.ones(1, bool), np.array([6]))
    indicators = feature_map.compute_features(column)[feature_map.get_smooth_indices(0)]
    np.testing.assert_allclose(indicators.T, INDICATOR_HEIGHT * np.eye(6)[codes], rtol=1e-6)
    assert len(feature_map.get_linear_indices(0)) == 5
