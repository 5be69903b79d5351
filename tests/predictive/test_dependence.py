import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import signal, stats
from sklearn.metrics import mutual_info_score

from slimbayes.predictive.dependence import (
    bin_ranks,
    compute_effective_sample_fraction,
    compute_mutual_information,
    detect_serial_correlation,
    estimate_serial_correlation,
    tabulate_ranks,
)

CELLS = st.sampled_from([np.nan, *range(-8, 9)])


@given(arrays(float, (2, 40), elements=CELLS, fill=st.nothing()))
def test_mutual_information_matches_sklearn_on_complete_rows(values):
    codes = bin_ranks(values)
    is_complete = ~np.isnan(values).any(axis=0)
    [information] = compute_mutual_information(tabulate_ranks(codes[:1], codes[1:]))
    assert information == pytest.approx(
        mutual_info_score(*codes[:, is_complete]) if is_complete.any() else 0, abs=1e-9
    )


@given(arrays(float, (3, 25), elements=CELLS, fill=st.nothing()))
def test_bins_depend_only_on_ranks_and_ties_share_a_bin(values):
    codes = bin_ranks(values)
    assert np.array_equal(codes, bin_ranks(np.exp(values)))
    assert np.array_equal(codes[:, ::-1], bin_ranks(values[:, ::-1]))
    assert np.array_equal(codes == 4, np.isnan(values))


def test_g_statistic_is_chi_squared_under_independence():
    first, second = bin_ranks(np.random.default_rng(0).exponential(size=(2000, 400))).reshape(
        2, 1000, -1
    )
    statistic = 2 * 400 * compute_mutual_information(tabulate_ranks(first, second))
    assert stats.kstest(statistic, stats.chi2(9).cdf).pvalue > 0.001


@pytest.mark.parametrize("autocorrelation", [0.0, 0.4, 0.8])
def test_ar1_correlation_and_effective_sample_size_are_recovered(autocorrelation):
    innovations = np.random.default_rng(0).normal(size=(2000, 500))
    series = stats.zscore(signal.lfilter([1], [1, -autocorrelation], innovations), axis=1)
    estimates = estimate_serial_correlation(series, series)
    assert estimates.mean() == pytest.approx(autocorrelation, abs=0.02)
    assert estimates.std() < 1.05 * np.sqrt(2 / 500)
    correlations = (series[:1000] * series[1000:]).mean(axis=1)
    assert 500 * compute_effective_sample_fraction(estimates).mean() == pytest.approx(
        1 / correlations.var(), rel=0.15
    )


def test_only_significant_and_large_serial_correlations_are_detected():
    rng = np.random.default_rng(0)
    series = np.array(
        [signal.lfilter([1], [1, -phi], rng.normal(size=20_000)) for phi in (0, 0.1, 0.6)]
    )
    series = stats.zscore(series, axis=1)
    assert detect_serial_correlation(series, series) == pytest.approx([0, 0, 0.6], abs=0.03)
    short = rng.normal(size=(500, 40))
    assert (estimate_serial_correlation(short, short) > 0.2).sum() > 20
    assert not detect_serial_correlation(short, short).any()


def test_a_sorted_table_has_no_serial_correlation():
    rng = np.random.default_rng(0)
    key = np.sort(rng.normal(size=2000))
    table = np.array([key, -key, key + 0.3 * rng.normal(size=2000)])
    assert np.corrcoef(table[2, 1:], table[2, :-1])[0, 1] > 0.9
    assert np.abs(estimate_serial_correlation(table, table)).max() < 0.1
