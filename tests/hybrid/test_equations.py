"""Discrete variables, effects on the mean and intervals, in the presence of a hidden cause."""

import numpy as np
import pandas as pd
import pytest
from hidden import create_hybrid, get_edge_set, simulate_proxies
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import logsumexp, ndtr

import slimbayes as sb
from slimbayes.hybrid.equations import HybridEquationSampler, add_latent_features, relabel_latents
from slimbayes.mechanisms.columns import Column
from slimbayes.mechanisms.equation import STANDARD_NORMAL
from slimbayes.mechanisms.features import fit_feature_map
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.posterior import Predictors
from slimbayes.predictive import network_density

pytestmark = [
    pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::slimbayes.ModelWarning"),
]


def simulate_mixed_table(row_count, seed=0):
    """The latent drives a column of each type, and the binary one has a continuous child."""
    rng, latent, table = simulate_proxies(row_count, seed)
    noise = rng.normal(size=(5, row_count))
    table["smokes"] = np.where(latent + noise[0] > 0.5, "yes", "no")
    table["rating"] = np.digitize(latent + noise[1], [-1.5, -0.5, 0.5, 1.5])
    table["visits"] = rng.poisson(np.exp(1 + 0.5 * latent + 0.3 * noise[2]))
    table["marker"] = np.maximum(noise[3] - latent, -0.7)
    table["cough"] = 0.8 * (table.smokes == "yes") + noise[4]
    return table


@pytest.fixture(scope="module")
def mixed_fit():
    model = create_hybrid(2, draws=30, column_types={"visits": "count"})
    return model.fit(simulate_mixed_table(1000))


def test_hidden_cause_of_every_column_type_is_found(mixed_fit):
    types = mixed_fit.column_types_[["smokes", "rating", "visits", "marker"]]
    assert types.tolist() == ["binary", "ordinal", "count", "censored"]
    assert get_edge_set(mixed_fit) == {("smokes", "cough")}
    loadings = mixed_fit.loadings().query("source == 'hidden1'")
    assert set(loadings.target) == {"a", "b", "c", *types.index}


def test_samples_have_valid_levels_and_the_moments_of_the_table(mixed_fit):
    sample, table = mixed_fit.sample(4000), simulate_mixed_table(1000)
    assert set(sample.smokes) == {"yes", "no"}
    assert set(sample.rating) == set(range(5))
    assert (sample.visits == sample.visits.round().clip(lower=0)).all()
    assert sample.marker.min() == pytest.approx(-0.7)
    sample, table = (each.assign(smokes=each.smokes == "yes") for each in (sample, table))
    np.testing.assert_allclose((sample.mean() - table.mean()) / table.std(), 0, atol=0.08)
    np.testing.assert_allclose(sample.corr(), table.corr(), atol=0.1)


def test_saved_fit_gives_the_same_density(mixed_fit, tmp_path):
    mixed_fit.save(tmp_path / "fit.nc")
    rows = simulate_mixed_table(5, seed=1)
    loaded = sb.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(loaded.score_samples(rows), mixed_fit.score_samples(rows))


def test_probabilities_of_the_levels_sum_to_one(mixed_fit):
    levels = pd.MultiIndex.from_product([["no", "yes"], range(5)], names=["smokes", "rating"])
    rows = levels.to_frame(index=False).reindex(columns=mixed_fit.column_types_.index)
    repeated = pd.concat([rows] * 10, ignore_index=True)
    assert np.exp(mixed_fit.score_samples(repeated)).sum() / 10 == pytest.approx(1, abs=0.02)


def integrate_row(posterior, draw, row):
    """Return the log density on a grid over the latents, summed over a missing binary cell."""
    latent_count, grid = len(posterior.latent_sources), np.linspace(-7, 7, 141)
    scores = np.stack(np.meshgrid(*[grid] * latent_count), axis=-1).reshape(-1, latent_count)
    log_prior = np.zeros(len(scores))
    for values, index in zip(scores.T, posterior.get_draw("factor_shape", draw), strict=True):
        weight, mean, sd = posterior.get_mixture(index)[..., None]
        density = (weight / sd * np.exp(-0.5 * ((values - mean) / sd) ** 2)).sum(axis=0)
        log_prior += np.log(0.1 * density / np.sqrt(2 * np.pi) + 1e-300)
    terms, binary = [], posterior.schema.get_index("smokes")
    for level in posterior.schema.level_values[binary] if np.isnan(row[binary]) else [row[binary]]:
        values = np.tile(np.where(np.arange(len(row)) == binary, level, row), (len(scores), 1))
        features = posterior.compute_features(
            Predictors(values, None, scores), np.arange(len(row) + latent_count)
        )
        densities = [
            posterior.get_equation(draw, j).compute_log_density(features, values[:, j])
            for j in np.flatnonzero(~np.isnan(values[0]))
        ]
        terms.append(log_prior + sum(densities))
    return logsumexp(terms)


def compute_filter_error(model):
    """Return the largest error in log density, on complete rows and on rows with missing cells."""
    table, posterior = simulate_mixed_table(6, seed=1), model.posterior_
    table.loc[2:, "smokes"], table.loc[4:, "marker"] = None, np.nan
    rows = model._encode_rows(table)
    draw = int(np.argmin(np.count_nonzero(posterior.pooled("weight"), axis=1)))
    order = np.concatenate(list(posterior.iter_generations(draw)))
    center, scale = (posterior.get_draw(f"score_{name}", draw) for name in ("center", "scale"))
    estimates = network_density._filter_particles(
        np.random.default_rng(0), posterior, draw,
        [(j, posterior.get_equation(draw, j)) for j in order],
        np.column_stack([-center / scale, 1 / scale])[None],
        *(part.repeat(400, axis=0) for part in (rows.values, rows.intervened, rows.group)),
    )  # fmt: skip
    exact = [integrate_row(posterior, draw, row) for row in rows.values]
    return np.abs(logsumexp(estimates.reshape(6, 400), axis=1) - np.log(400) - exact).max()


def test_particle_filter_matches_quadrature(mixed_fit):
    assert compute_filter_error(mixed_fit) < 0.03


def test_quadrature_catches_missing_importance_weights(mixed_fit, monkeypatch):
    original = network_density.propose_latents
    monkeypatch.setattr(network_density, "propose_latents", lambda *a: (original(*a)[0], 0.0))
    assert compute_filter_error(mixed_fit) > 0.3


def compute_z_scores(simulate, replicate_count):
    """Return the errors of the weight of t -> y in posterior sds, each on its own table."""
    z_scores = []
    for seed in range(replicate_count):
        table, expected = simulate(seed)
        model = create_hybrid(1, structure=[("t", "y")], chains=1, draws=24).fit(table)
        scale = model.posterior_.schema.scale[model.posterior_.schema.get_indices(["t", "y"])]
        weights = model.posterior_.pooled("weight")[:, 0] * scale[1] / scale[0]
        z_scores.append((weights.mean() - expected) / weights.std(ddof=1))
    return np.array(z_scores)


def simulate_confounded_risk(seed):
    """Return a table with binary t and y and 10% missing cells, and the true risk difference."""
    rng, latent, table = simulate_proxies(500, seed)
    table["t"] = 1.0 * (0.7 * latent + rng.normal(size=500) > 0)
    table["y"] = 1.0 * (0.6 * table.t + latent + rng.normal(size=500) > 0.5)
    risk_difference = np.mean(ndtr(latent + 0.1) - ndtr(latent - 0.5))
    return table.mask(rng.random(table.shape) < 0.1), risk_difference


def test_risk_difference_is_calibrated_with_missing_cells():
    z_scores = compute_z_scores(simulate_confounded_risk, 16)
    assert abs(z_scores.mean()) < 0.75
    assert 0.55 < z_scores.std() < 1.5


def test_calibration_catches_latents_from_other_rows(monkeypatch):
    original = HybridEquationSampler.draw_equations

    def draw_with_shifted_latent(self, rng, design, graph):
        columns = design.columns.copy()
        columns[-2] = np.roll(columns[-2], 1)
        return original(self, rng, design._replace(columns=columns), graph)

    monkeypatch.setattr(HybridEquationSampler, "draw_equations", draw_with_shifted_latent)
    assert compute_z_scores(simulate_confounded_risk, 3).mean() > 2


def test_estimate_effect_gives_the_risk_difference():
    rng, latent, table = simulate_proxies(4000)
    table["t"] = latent + rng.normal(size=4000) > 0
    table["y"] = 0.6 * table.t + latent + rng.normal(size=4000) > 0.5
    model = create_hybrid(1, forbidden=[("y", "t")], draws=30).fit(table)
    expected = np.mean(ndtr(latent + 0.1) - ndtr(latent - 0.5))
    assert table.groupby("t").y.mean().diff().iloc[1] > expected + 0.2
    assert model.estimate_effect("t", "y").effect == pytest.approx(expected, abs=0.04)
    assert model.get_adjustment_set("t", "y", 0.3).index.tolist() == ["hidden1"]


@pytest.mark.parametrize("confounding", [0, 1])
def test_effect_is_the_average_when_a_fifth_of_the_treated_respond(confounding):
    rng, latent, table = simulate_proxies(2000)
    table["t"] = confounding * latent + rng.normal(size=2000) > 0
    response = 5.0 * table.t * (rng.random(2000) < 0.2)
    table["y"] = response + latent + rng.normal(size=2000)
    model = create_hybrid(forbidden=[("y", "t")], draws=30).fit(table)
    assert get_edge_set(model) == {("t", "y")}
    assert model.confounding_probability_.loc["a", "y"] > 0.9
    estimates = (
        model.edges().weight[0],
        model.effects(source="t", target="y").effect[0],
        model.estimate_effect("t", "y").effect,
    )
    assert estimates == pytest.approx([response[table.t].mean()] * 3, abs=0.2)


def test_shift_is_that_of_the_mean():
    rng, latent, table = simulate_proxies(2000)
    arm = np.where(np.arange(2000) % 5 < 2, "drug", "control")
    response = (arm == "drug") * (1 + 5.0 * (rng.random(2000) < 0.2))
    table["y"] = response + latent + rng.normal(size=2000)
    shifts = create_hybrid(draws=30).fit(table, groups=arm).shifts().set_index("target")["shift"]
    assert shifts.to_dict() == pytest.approx({"y": response[arm == "drug"].mean()}, abs=0.2)


def simulate_serial_rows(seed, correlation=0.8):
    """Every source is an AR(1) process, and the weight of t -> y is 0.5."""
    innovations = np.random.default_rng(seed).laplace(size=(6, 1500))
    latent, *noise = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations)
    values = np.outer(latent, [1, -1, 1, 0.7, 1]) + 0.7 * np.transpose(noise)
    values[:, 4] += 0.5 * values[:, 3]
    return pd.DataFrame(values, columns=["a", "b", "c", "t", "y"]), 0.5


def test_intervals_allow_for_serial_correlation():
    independent, correlated = (
        create_hybrid(1, structure=[("t", "y")], noise="gaussian", prior="gaussian", draws=150)
        .fit(simulate_serial_rows(0, correlation)[0])
        .posterior_.pooled("weight")
        .std()
        for correlation in (0.0, 0.8)
    )
    expected_ratio = np.sqrt((1 + 0.8**2) / (1 - 0.8**2))
    assert correlated / independent == pytest.approx(expected_ratio, rel=0.25)


@given(st.permutations(range(3)), st.integers(0, 3), st.integers(0, 2**16))
def test_relabelling_preserves_the_mean_and_the_variance(permutation, factor_count, seed):
    rng, slots = np.random.default_rng(seed), np.array(permutation[:factor_count], int)
    feature_map = fit_feature_map(np.zeros((2, 1)), np.zeros(2, bool), np.zeros(2, np.int64))
    space = SourceSpace((Column(),) * 2, np.zeros(0, int), add_latent_features(feature_map, 3))
    weights, signs = rng.normal(size=4), rng.choice([-1.0, 1.0], factor_count)
    equation = space.create_linear_equation(
        1, np.array([0, 2, 3, 4]), weights, 0.3, 0.5, STANDARD_NORMAL
    )
    columns = rng.normal(size=(5, 4))
    features = add_latent_features(feature_map, factor_count).compute_features(
        np.vstack([columns[:2], signs[:, None] * columns[2 + slots]])
    )
    relabelled = relabel_latents(equation, feature_map, slots, signs)
    mean, sd = relabelled.compute_location_scale(features)
    expected = 0.3 + weights[0] * columns[0] + weights[1 + slots] @ columns[2 + slots]
    np.testing.assert_allclose(mean, expected, atol=1e-5)
    np.testing.assert_allclose(sd**2, 0.25 + np.square(np.delete(weights[1:], slots)).sum())
