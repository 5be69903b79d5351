"""Small problems with hidden causes, in the form that the samplers read."""

import numpy as np
import pandas as pd

import slimbayes as sb
from slimbayes.dag.bitsets import list_members
from slimbayes.dag.misspecification import Dependence
from slimbayes.dag.target import Target
from slimbayes.dag.working_data import ModelOptions, Specification, build_working_data
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.initialization import Initialization
from slimbayes.hybrid.sampler import LatentTarget
from slimbayes.hybrid.slots import encode_structure, replace_latents
from slimbayes.hybrid.sparse_sampler import SparseSampler
from slimbayes.hybrid.sparse_search import Candidate
from slimbayes.hybrid.state import LatentModel


def prepare_working_data(values, noise="adaptive", interventions=None, is_flexible=False):
    schema, rows, _ = prepare_dataset(
        values, kind="network", log=False, interventions=interventions
    )
    nothing = np.zeros(values.shape[1], bool)
    specification = Specification(
        options=ModelOptions(noise, is_flexible, 1.0),
        is_logged=nothing,
        is_truncated=nothing,
        is_misspecified=nothing,
        is_unordered=nothing,
        is_flexible=nothing | is_flexible,
        row_count=len(values),
    )
    no_constraints = np.where(np.eye(len(nothing)), 0, np.nan)
    return build_working_data(schema, rows, no_constraints, specification)


def build_latent_model(
    values, n_hidden=3, noise="adaptive", latent_family="adaptive", interventions=None
):
    data = prepare_working_data(values, noise, interventions).data
    return LatentModel(data, n_hidden, noise, latent_family)


def build_hybrid_sampler(values, scores, best):
    """Return a sampler at temperature 1 whose chains start from the structure `best`."""
    working = prepare_working_data(values)
    no_pairs = np.zeros(working.data.edge_prior.fixed_penalty.shape, bool)
    observed = Target(working, no_pairs, Dependence(False, no_pairs, 0.0 * no_pairs, 0.0), 1.0, 1.0)
    encoded = encode_structure(best)
    visited = {encoded: Candidate(scores.score_structure(best), encoded)}
    target = LatentTarget(scores.model, [scores.design], working, observed)
    return SparseSampler(target, Initialization(scores, visited, [best]))


def build_block_scores(values, **options):
    model = build_latent_model(values, **options)
    reference = np.eye(*model.data.edge_prior.fixed_penalty.shape, k=1, dtype=bool)
    return BlockScores(model, model.data.design, model.pad_slots(reference))


def build_structure(parents, latents=(), slot_count=3):
    """Return the adjacency matrix with slots, from the bitsets of parents and of children."""
    structure = np.zeros((len(parents), len(parents) + slot_count), bool)
    for child, bitset in enumerate(parents):
        structure[child, list(list_members(bitset))] = True
    return replace_latents(structure, len(parents), list(latents))


def simulate_confounded_chain(n_rows, seed=0):
    """0 -> 1 -> 2 and 3 -> 4, with one hidden cause of 1, 2 and 3, and another of 3 and 4."""
    rng = np.random.default_rng(seed)
    x, (first, second) = rng.laplace(size=(5, n_rows)), rng.laplace(size=(2, n_rows))
    x[1] += 0.8 * x[0] + first
    x[2] += -0.7 * x[1] + first
    x[3] += -first + 0.8 * second
    x[4] += 0.6 * x[3] + second
    return x.T


def simulate_proxies(row_count, seed=0):
    """Return a generator, a Laplace latent of variance 1, and a table of three of its children."""
    rng = np.random.default_rng(seed)
    latent, *noise = rng.laplace(size=(4, row_count)) / np.sqrt(2)
    values = np.outer(latent, [1, -1, 1]) + 0.7 * np.transpose(noise)
    return rng, latent, pd.DataFrame(values, columns=["a", "b", "c"])


def create_hybrid(*args, **options):
    return sb.Hybrid(*args, **{"random_state": 0, "n_jobs": 1, "chains": 2, "draws": 60} | options)


def get_edge_set(model):
    return set(map(tuple, model.edges()[["source", "target"]].to_numpy()))
