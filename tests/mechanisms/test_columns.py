import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slimbayes.likelihoods.censored import CensoredLikelihood
from slimbayes.mechanisms.columns import Column, Logarithm

POINTS = st.lists(st.floats(-50, 500), min_size=1, max_size=20).map(np.array)


@st.composite
def logged_columns(draw):
    """A column with the logarithm of a log-normal sample, and that sample standardised."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    positive = rng.lognormal(draw(st.floats(-10, 10)), draw(st.floats(0.1, 2)), 100)
    values = (positive - positive.mean()) / positive.std()
    return Column(Logarithm.fit(values, positive.mean() / positive.std())), values, positive


@given(logged_columns())
def test_working_scale_of_the_training_values_is_their_standardised_logarithm(case):
    column, values, positive = case
    expected = (np.log(positive) - np.log(positive).mean()) / np.log(positive).std()
    np.testing.assert_allclose(column.to_working(values), expected, atol=1e-7)


@given(logged_columns(), POINTS)
def test_logarithm_is_an_increasing_bijection_of_the_real_line(case, points):
    column = case[0]
    assert column.from_working(column.to_working(points)) == pytest.approx(points, abs=1e-7)
    assert column.to_working(column.from_working(points)) == pytest.approx(points, abs=1e-6)
    assert (column.to_working(points + 1e-3) > column.to_working(points)).all()


@given(logged_columns(), POINTS)
def test_log_jacobian_is_the_log_derivative(case, points):
    column, values, _ = case
    points = np.append(points, values)
    step = 1e-5 * np.maximum(np.abs(points + column.logarithm.offset), column.logarithm.low)
    derivative = (column.to_working(points + step) - column.to_working(points - step)) / (2 * step)
    assert column.compute_log_jacobian(points) == pytest.approx(np.log(derivative), abs=1e-4)


@given(logged_columns(), st.floats(-3, 3), st.floats(0.02, 1), st.sampled_from([1.0, np.inf]))
def test_censored_moments_match_a_dense_sum(case, predictor, sd, upper_limit):
    column = Column(case[0].logarithm, CensoredLikelihood(-0.5, upper_limit))
    z = np.linspace(-8, 8, 40_001)
    weight = np.exp(-0.5 * z**2) / np.exp(-0.5 * z**2).sum()
    values = column.decode_latent(predictor + sd * z)
    expected = weight @ values, (weight * z) @ values / sd, weight @ (values - weight @ values) ** 2
    moments = np.ravel(column.compute_moments(np.array([predictor]), sd))
    assert moments == pytest.approx(expected, rel=0.02, abs=1e-4)
