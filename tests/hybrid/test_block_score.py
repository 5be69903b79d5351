"""The score of a block, against plain NumPy."""

import itertools

import numpy as np
import pytest
from hidden import build_block_scores, build_structure, simulate_confounded_chain
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from slimbayes.dag.score_cache import create_local_score, get_family_fit
from slimbayes.hybrid.block_likelihood import accumulate_gaussian_likelihood
from slimbayes.hybrid.blocks import find_block, fit_gaussian
from slimbayes.hybrid.quadrature import accumulate_mixture_likelihood
from slimbayes.hybrid.structure_score import compute_gain
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.numerics.jit import jit_kernel

ROWS = 400
PARENTS = 0, 0b1, 0b10, 0, 0b1000
# Each is tested on the block of variable 2.
STRUCTURES = {
    "no cause": build_structure((0, 0, 0b11, 0, 0)),
    "one cause": build_structure(PARENTS, [0b01110]),
    "two causes": build_structure(PARENTS, [0b01110, 0b11000]),
    "three causes": build_structure(PARENTS, [0b01110, 0b11000, 0b00011]),
}


@jit_kernel
def evaluate_gaussian(block, theta, gradient, information):
    return accumulate_gaussian_likelihood(block, theta, gradient, information)


@jit_kernel
def evaluate_mixture(block, data, theta, mixture_indices, gradient, information):
    return accumulate_mixture_likelihood(block, data, theta, mixture_indices, gradient, information)


@pytest.fixture(scope="module", params=["observed", "experiments"])
def scores(request):
    is_set = np.zeros((ROWS, 5), bool)
    if request.param == "experiments":
        is_set[:80, 2] = is_set[50:140, 3] = True
    return build_block_scores(simulate_confounded_chain(ROWS), interventions=is_set)


def compute_reference_terms(scores, block, theta):
    """Residuals and which of them count, both (members, rows); loadings; the log Jacobian."""
    design = scores.design
    equations = np.zeros((len(block.members), len(design.columns) + block.n_hidden))
    equations[block.equation, block.column] = theta
    is_included = design.row_mask[design.pattern[block.members]] > 0
    jacobian = is_included.sum(axis=1) @ np.log(
        equations[np.arange(len(is_included)), block.members]
    )
    residuals = equations[:, : len(design.columns)] @ design.columns
    return residuals, is_included, equations[:, len(design.columns) :], jacobian


def compute_reference_gaussian(scores, block, theta):
    residuals, is_included, loadings, total = compute_reference_terms(scores, block, theta)
    covariance = np.eye(len(is_included)) + loadings @ loadings.T
    for kept in np.unique(is_included.T, axis=0):
        if kept.any():
            distribution = multivariate_normal(cov=covariance[np.ix_(kept, kept)])
            total += np.sum(
                distribution.logpdf(residuals[kept][:, (kept == is_included.T).all(axis=1)].T)
            )
    return total


def compute_reference_mixture(scores, block, theta, shape):
    """Every source has this shape, and the causes are summed over a fine, fixed grid."""
    mixtures, step = load_mixture_table("adaptive"), (0.1, 0.1, 0.25, 0.5)[block.n_hidden]
    fine = np.linspace(-40, 40, 8001)
    standardized = (fine[:, None] - mixtures.mean[shape]) / mixtures.sd[shape]
    density = (mixtures.weight[shape] / mixtures.sd[shape] * np.exp(-(standardized**2) / 2)).sum(
        axis=1
    )
    density /= np.sqrt(2 * np.pi)
    residuals, is_included, loadings, total = compute_reference_terms(scores, block, theta)
    z = np.array(list(itertools.product(np.arange(-6, 6, step), repeat=block.n_hidden)))
    joint = np.tile(np.interp(z, fine, density).prod(axis=1), (ROWS, 1)) * step**block.n_hidden
    for own, counts, loading in zip(residuals, is_included, loadings, strict=True):
        joint[counts] *= np.interp(own[counts, None] - z @ loading, fine, density)
    return total + np.log(joint.sum(axis=1)).sum()


def fit_gaussian_block(scores, structure, variable=2):
    return fit_gaussian(scores.data, structure, find_block(scores.data, structure, variable), True)


def perturb_mode(scores, structure):
    gaussian = fit_gaussian_block(scores, structure)
    block, theta = gaussian.block, gaussian.fit.theta
    theta = theta + 0.04 * np.random.default_rng(0).standard_normal(len(theta))
    return block, theta, np.zeros(len(theta)), np.zeros((len(theta),) * 2)


def estimate_derivative(function, theta, direction):
    return (function(theta + 1e-3 * direction) - function(theta - 1e-3 * direction)) / 2e-3


@pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)
def test_gaussian_likelihood_and_gradient_match_numpy(scores, structure):
    block, theta, gradient, information = perturb_mode(scores, structure)
    value = evaluate_gaussian(block, theta, gradient, information)
    assert value == pytest.approx(compute_reference_gaussian(scores, block, theta), abs=1e-3)
    expected = [
        estimate_derivative(
            lambda point: compute_reference_gaussian(scores, block, point), theta, direction
        )
        for direction in np.eye(len(theta))
    ]
    np.testing.assert_allclose(gradient, expected, atol=0.02)


@pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)
def test_quadrature_matches_a_fine_grid(scores, structure):
    student = 5  # smooth enough for the grid, and far from the Gaussian
    block, theta, gradient, information = perturb_mode(scores, structure)
    mixture_indices = np.full(len(block.members) + block.n_hidden, student)
    value = evaluate_mixture(
        block, scores.build_integrand(block), theta, mixture_indices, gradient, information
    )
    expected = compute_reference_mixture(scores, block, theta, student)
    assert abs(expected - compute_reference_gaussian(scores, block, theta)) > 4
    assert value == pytest.approx(expected, abs=0.1 + 0.6 * block.n_hidden)
    if block.n_hidden < 3:
        direction = gradient / np.linalg.norm(gradient)
        derivative = estimate_derivative(
            lambda point: compute_reference_mixture(scores, block, point, student), theta, direction
        )
        assert gradient @ direction == pytest.approx(derivative, rel=0.06)


def test_score_and_wald_tests_predict_the_refitted_gain(scores):
    structure = STRUCTURES["one cause"]
    for edge in [(2, 0), (3, 0)]:
        graph, larger = scores.create_graph(structure), structure.copy()
        refit, larger[edge] = (
            compute_gain(scores.tables, graph, np.array([edge]), False, -np.inf),
            True,
        )
        assert scores.predict_toggle_gains(structure)[edge] == pytest.approx(refit, abs=1.5)
        assert scores.predict_toggle_gains(larger)[edge] == pytest.approx(-refit, abs=1.5)


def test_singleton_block_has_the_non_gaussian_gain_of_the_local_score(scores):
    structure = build_structure(PARENTS)
    for child, is_parent in enumerate(structure):
        family = child, np.flatnonzero(is_parent), np.empty(is_parent.sum() + 1)
        learned, gaussian = (
            get_family_fit(create_local_score(scores.design, load_mixture_table(noise)), *family)[0]
            for noise in ("adaptive", "gaussian")
        )
        gain = scores.score_block(structure, child, -np.inf).score
        gain -= fit_gaussian_block(scores, structure, child).score
        assert gain == pytest.approx(learned - gaussian, abs=1)


@given(st.sampled_from(list(STRUCTURES)), st.lists(st.floats(-30, 30), min_size=2, max_size=4))
def test_score_is_independent_of_the_cache_contents(name, margins):
    values = simulate_confounded_chain(100)
    used = build_block_scores(values)
    pair = used.reference, STRUCTURES[name]
    exact = build_block_scores(values).compute_gain(*pair)
    for margin in margins:
        answer = used.compute_gain(*pair, exact + margin)
        assert answer == build_block_scores(values).compute_gain(*pair, exact + margin)
        assert answer == exact or (answer == -np.inf and margin > 0)


def test_gaussian_fit_with_latents_is_not_far_below_the_nested_fit():
    """Zero loadings give the fit without latents, so a large deficit is an optimiser's failure."""
    rng, deficits = np.random.default_rng(2), []
    values = rng.normal(size=(ROWS, 1)) + rng.uniform(0.1, 0.6, 5) * rng.normal(size=(ROWS, 5))
    scores = build_block_scores(values)
    for _ in range(600):
        parents = [int(rng.integers(2**child)) for child in range(5)]
        pairs = rng.choice([0b10001, 0b00110, 0b11000], 2)
        latents = set((rng.integers(32, size=2) | pairs).tolist())
        totals = [
            sum(
                fit_gaussian(scores.data, structure, index, False).score
                for index in scores.list_blocks(structure, np.arange(5))
            )
            for structure in (build_structure(parents), build_structure(parents, latents))
        ]
        deficits.append(totals[0] - totals[1])
    assert max(deficits) < 40


def test_latent_cannot_replace_the_continuous_parent_of_a_discrete_variable():
    """In 0 -> 1 -> 2, a latent of 1 and 2 can imitate the covariance of 1 <- 0 -> 2."""
    rng = np.random.default_rng(0)
    cause = rng.normal(size=ROWS)
    ordinal = np.digitize(cause + 0.1 * rng.normal(size=ROWS), [-1.2, 0, 0.3])
    cause += ordinal
    values = np.column_stack([cause, cause + 2 * rng.normal(size=ROWS), ordinal])
    scores = build_block_scores(values)
    imitation = build_structure((0, 0b1, 0b10), [0b110])
    assert scores.compute_gain(build_structure((0, 0b1, 0b1)), imitation) < 0
