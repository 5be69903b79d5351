"""Gaussian process factors through the public interface."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import slimbayes as sb
from slimbayes.gp.covariance import CORRELATION
from slimbayes.gp.prediction import GPPredictor

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
QUICK = {"chains": 2, "draws": 60, "n_jobs": 1, "random_state": 0}


def build_estimator(n_factors=4, prior="gp", **options):
    return sb.Factors(n_factors, prior=prior, **QUICK | options)


def simulate_table(rng, *factors, size=8, noise=0.4):
    """Each factor drives `size` variables of its own."""
    signal = np.column_stack(factors).repeat(size, axis=1)
    return pd.DataFrame(signal + noise * rng.standard_normal(signal.shape)).add_prefix("x")


def match_factor(fit, factor):
    """The name of the fitted factor that is most like this one, and their correlation."""
    correlation = fit.scores_.corrwith(pd.Series(factor, fit.scores_.index)).abs()
    return correlation.idxmax(), correlation.max()


def get_finding_kinds(fit):
    return {finding.kind for finding in fit.check()}


@pytest.fixture(scope="module")
def problem():
    return sb.simulate.smooth_factors(30, 120, 2, length_scales=[0.03, 0.15], random_state=1)


@pytest.fixture(scope="module")
def fit(problem):
    return build_estimator().fit(problem.data, times=60 * problem.times)


def test_factors_and_length_scales_are_recovered_in_the_users_units(problem, fit):
    assert fit.scores_.shape[1] == 2
    assert problem.score_error(fit.scores_) < 0.02
    for name, scale in problem.length_scales.items():
        found = fit.length_scales_.loc[match_factor(fit, problem.scores[name])[0]]
        assert 0.6 < found["length_scale"] / (60 * scale) < 1.6
    assert not get_finding_kinds(fit) & {"not_smooth", "alike_kernels"}


def test_trajectory_equals_scores_at_training_times(problem, fit):
    curves = fit.trajectories(60 * problem.times)
    assert list(curves) == ["factor", "time", "mean", "lower", "upper"]
    means = curves["mean"].to_numpy().reshape(2, -1).T
    # Scores include the nugget term, which is small here but has positive probability.
    assert np.abs(means - fit.scores_.to_numpy()).mean() < 0.05


def test_bands_widen_away_from_the_data_and_with_the_level(fit):
    def compute_width(time, level=0.9):
        curves = fit.trajectories(time, level=level)
        return (curves["upper"] - curves["lower"]).to_numpy()

    assert (compute_width(300) > 3 * compute_width(31)).all()
    assert (compute_width(30, 0.5) < 0.6 * compute_width(30)).all()


def test_neighbor_approximation_matches_dense_prediction(fit):
    posterior, new = fit.posterior_, np.array([[0.7], [22.2], [41.0], [60.5]])
    old = posterior.summary["point_time"].to_numpy()
    for factor in range(2):
        scale, own, curve, center, size = (
            posterior.pooled(name)[5, factor]
            for name in ("length_scale", "own_share", "curve", "score_center", "score_scale")
        )
        among = CORRELATION["rbf"](cdist(old, old) / scale) + 1e-5 * np.eye(len(old))
        dense = CORRELATION["rbf"](cdist(new, old) / scale) @ np.linalg.solve(among, curve)
        mean, _ = GPPredictor(posterior, np.array([5])).predict(factor, new, np.zeros(4, int))
        assert mean[0] == pytest.approx((np.sqrt(1 - own) * dense - center) / size, abs=0.03)


def test_bands_cover_at_held_out_times():
    covered = []
    for seed in range(6):
        problem = sb.simulate.smooth_factors(20, 90, 1, length_scales=0.05, random_state=seed)
        held = (np.arange(90) % 30 > 22) | (np.arange(90) % 4 == 0)
        fit = build_estimator(2).fit(problem.data[~held], times=problem.times[~held])
        truth = problem.scores.iloc[:, 0]
        truth = (truth - truth[~held].mean()) / truth[~held].std(ddof=0)
        truth = truth[held].to_numpy() * np.sign(fit.scores_.iloc[:, 0].corr(truth))
        curve = fit.trajectories(problem.times[held]).head(held.sum())
        covered += list((curve["lower"] <= truth) & (truth <= curve["upper"]))
    assert 0.8 < np.mean(covered) < 0.98


def test_length_scales_separate_gaussian_factors_that_sparsity_cannot():
    problem = sb.simulate.smooth_factors(
        20, 200, 2, length_scales=[0.008, 0.05], density=1.0, noise_sd=0.7, random_state=4
    )
    without_times = sb.Factors(2, prior="gaussian", **QUICK).fit(problem.data)
    timed = build_estimator(2).fit(problem.data, times=problem.times)
    assert problem.score_error(timed.scores_) < 0.03
    assert problem.score_error(without_times.scores_) > 2 * problem.score_error(timed.scores_)


def test_similar_kernels_are_reported_where_loadings_overlap():
    problem = sb.simulate.smooth_factors(
        20, 100, 2, length_scales=0.04, density=1.0, random_state=0
    )
    assert "alike_kernels" in get_finding_kinds(
        build_estimator(2).fit(problem.data, times=problem.times)
    )


def test_a_factor_with_no_smoothness_is_recognised_among_replicates():
    rng = np.random.default_rng(0)
    times = rng.permutation(np.arange(12.0).repeat(5))
    trend, batch = np.sin(times / 2), rng.standard_normal(60)
    fit = build_estimator().fit(simulate_table(rng, trend, batch), times=times)
    assert fit.length_scales_["smooth"].to_dict() == {
        match_factor(fit, trend)[0]: True,
        match_factor(fit, batch)[0]: False,
    }
    assert match_factor(fit, batch)[1] > 0.97
    assert fit.scores_[match_factor(fit, trend)[0]].groupby(times).std().max() < 0.1
    assert "not_smooth" in get_finding_kinds(fit)


@pytest.mark.parametrize("prior", ["gp", "tp"])
def test_series_of_unequal_length_have_separate_trajectories(prior):
    rng = np.random.default_rng(1)
    design = pd.DataFrame({"lab": list("aab"), "mouse": [1, 2, 1], "phase": [0, 2, 4]})
    design = design.loc[design.index.repeat([30, 20, 12])].reset_index(drop=True)
    design["hour"] = 10 * rng.random(62)
    truth = np.sin(design["hour"] + design.pop("phase")).to_numpy()
    table = simulate_table(rng, truth).mask(rng.random((62, 8)) < 0.15).join(design)
    fit = build_estimator(2, prior).fit(table, times="hour", series=["lab", "mouse"])
    assert match_factor(fit, truth)[1] > 0.98
    curves = fit.trajectories([1.0, 5.0])
    assert curves["series"].tolist()[::2] == [("a", 1), ("a", 2), ("b", 1)]
    pd.testing.assert_frame_equal(
        fit.trajectories([1.0, 5.0], series=("a", 2)), curves[2:4].reset_index(drop=True)
    )
    # A series that the fit has seen is predicted better than the same rows under a new name.
    assert fit.score(table) > fit.score(table.assign(lab="new")) + 0.5
    with pytest.raises(ValueError, match="no series"):
        fit.trajectories(series=("c", 1))


def test_the_t_process_learns_the_scale_of_each_series():
    rng = np.random.default_rng(2)
    series, times = np.arange(4).repeat(40), np.tile(np.arange(40.0), 4)
    truth = np.array([0.3, 1, 1, 3])[series] * np.sin(times / 2 + series)
    fit = build_estimator(1, "tp").fit(simulate_table(rng, truth), times=times, series=series)
    sizes = np.median(fit.posterior_.pooled("series_scale")[:, 0], axis=0)
    assert sizes[3] > 1.5 * sizes[1] > 2 * sizes[0]


def test_dates_round_trip_and_length_scales_are_in_days():
    rng = np.random.default_rng(3)
    dates = pd.date_range("2024-01-01", periods=60, freq="2D")
    table = simulate_table(rng, np.sin(np.arange(60) / 4))
    by_date, by_day = (build_estimator(1).fit(table, times=t) for t in (dates, 2.0 * np.arange(60)))
    pd.testing.assert_frame_equal(by_date.length_scales_, by_day.length_scales_)
    curve = by_date.trajectories(["2024-01-04"])
    assert curve["time"].tolist() == [pd.Timestamp("2024-01-04")]
    assert curve["mean"][0] == pytest.approx(by_day.trajectories(3.0)["mean"][0])


def test_each_period_is_learned_and_extrapolated():
    rng = np.random.default_rng(4)
    times = 200 * rng.random(120)
    daily, quick = np.sin(2 * np.pi * times / 24), np.sin(2 * np.pi * times / 7) ** 3
    fit = build_estimator(kernel="periodic").fit(simulate_table(rng, daily, quick), times=times)
    periods = fit.length_scales_["length_scale"]
    assert periods[
        [match_factor(fit, daily)[0], match_factor(fit, quick)[0]]
    ].tolist() == pytest.approx([24, 7], rel=0.01)
    later = np.arange(300, 324.0)
    curve = fit.trajectories(later).set_index("factor").loc[match_factor(fit, daily)[0], "mean"]
    assert abs(np.corrcoef(curve, np.sin(2 * np.pi * later / 24))[0, 1]) > 0.97


def test_a_field_in_the_plane_is_predicted_at_new_points():
    rng = np.random.default_rng(5)
    points = rng.random((160, 2))
    field = np.sin(5 * points[:, 0]) * np.cos(4 * points[:, 1])
    fit = build_estimator(2).fit(simulate_table(rng, field[:120]), times=points[:120])
    predicted = fit.trajectories(points[120:])
    assert list(predicted)[:3] == ["factor", "time_0", "time_1"]
    assert abs(np.corrcoef(predicted["mean"], field[120:])[0, 1]) > 0.95
    assert len(fit.trajectories()) == 120


def test_white_noise_gives_empty_tables():
    rng = np.random.default_rng(6)
    table, times = rng.standard_normal((16, 300)), np.arange(16)
    fit = build_estimator().fit(table, times=times)
    assert fit.trajectories().empty
    assert fit.length_scales_.empty
    assert np.isfinite(fit.score(table, times=times))


def test_a_saved_fit_gives_the_same_curves_and_scores(problem, fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded, rows, times = sb.load(tmp_path / "fit.nc"), problem.data[:5], np.arange(5.0)
    pd.testing.assert_frame_equal(loaded.trajectories(), fit.trajectories())
    assert (
        loaded.score_samples(rows, times=times).tolist()
        == fit.score_samples(rows, times=times).tolist()
    )


def test_row_density_does_not_depend_on_other_rows(problem, fit):
    rows, times = problem.data[:9], np.linspace(-5, 70, 9)
    alone = [fit.score(rows[k : k + 1], times=times[k : k + 1]) for k in range(9)]
    assert fit.score_samples(rows, times=times) == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "per_row", "message"),
    [
        ({}, {}, "needs the time of each row"),
        ({"kernel": "matern"}, {"times": np.arange(9)}, "matern32"),
        ({}, {"times": np.ones(9)}, "two different times"),
        ({}, {"times": np.arange(9), "series": np.arange(9)}, "two different times"),
        ({"kernel": "periodic"}, {"times": np.eye(9, 2)}, "not points in the plane"),
    ],
)
def test_invalid_time_designs_are_refused(options, per_row, message):
    with pytest.raises(ValueError, match=message):
        build_estimator(**options).fit(np.random.default_rng(0).normal(size=(9, 4)), **per_row)


def test_invalid_trajectory_arguments_are_refused(problem, fit):
    with pytest.raises(ValueError, match="fitted with times"):
        fit.score(problem.data)
    with pytest.raises(ValueError, match="without series"):
        fit.trajectories(series="a")
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.trajectories(level=90)


def test_iclr_activity_decreases_after_the_shift_to_acetate(shared_data):
    expression = pd.read_csv(shared_data / "ecoli" / "expression.csv")
    network = pd.read_csv(shared_data / "ecoli" / "connectivity.csv", index_col=0)
    fit = build_estimator(None, network=network, network_mode="fixed").fit(expression, times="time")
    curves = fit.trajectories([5, 180]).set_index(["factor", "time"])
    assert list(curves.index.unique("factor")) == list(network)
    assert curves.loc[("IclR", 180), "upper"] < curves.loc[("IclR", 5), "lower"]
