"""The inputs of the local score, and its lock-free hash tables, which threads share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import GROUP, DesignMatrix
from slimbayes.dag.feature_design import (
    FeatureDesign,
    Forms,
    build_feature_design,
    create_linear_forms,
    remove_group_means,
)
from slimbayes.dag.linear_score import fit_family
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_kernel, jit_no_refcount
from slimbayes.numerics.references import pass_by_reference

# 64-bit words in a cache entry, and those of them that precede the coefficients.
_CACHE_WIDTH, _HEADER_WIDTH = 16, 4
_MAX_CACHED_SHIFTS = 16

FamilyFit = tuple[float, float, int]  # score, noise sd, mixture index


@pass_by_reference
class LocalScore(NamedTuple):
    """A pure function from a family to its approximate log marginal likelihood, with its cache."""

    design: DesignMatrix
    mixtures: MixtureTable
    keys: Ints  # (2, columns): Zobrist keys of each column as a child and as a parent
    cache: Ints  # (a power of 2, width): checksum, score, sd, mixture index, coefficients
    features: FeatureDesign
    scores: Ints  # (a power of 2, 2): checksum and score, for families that are not linear


def create_local_score(
    design: DesignMatrix, mixtures: MixtureTable, forms: Forms | None = None
) -> LocalScore:
    """Return a local score with empty caches. By default every mechanism is linear."""
    width = len(design.kind)
    keys = np.random.default_rng(0).integers(1, 2**63, (2, width))
    entry_count = 2 ** min((2048 * width).bit_length(), width + width.bit_length() + 3, 19)
    shift_count = min(int(np.sum(design.term >= GROUP)), _MAX_CACHED_SHIFTS)
    cache = np.zeros((entry_count, _CACHE_WIDTH + shift_count), np.int64)
    features = build_feature_design(design, forms or create_linear_forms(design))
    scores = np.zeros((min(64 * entry_count, 2**21) if features.features.size else 1, 2), np.int64)
    return LocalScore(prepare_screening(design, features), mixtures, keys, cache, features, scores)


def prepare_screening(design: DesignMatrix, features: FeatureDesign) -> DesignMatrix:
    """With a model of change, the screening score reads the covariance within the groups."""
    if not features.change_key:
        return design
    indicators = np.flatnonzero(design.term == GROUP)
    return design._replace(
        covariance=remove_group_means(design.center, design.covariance, indicators)
    )


@jit_no_refcount
def read_score(scores: Ints, key: int) -> float:
    """Return the score that is stored under `key`, or NaN."""
    index = key & (len(scores) - 1)
    word = scores[index, 1]
    return np.int64(word).view(np.float64) if scores[index, 0] ^ word == key else np.nan


@jit_no_refcount
def write_score(scores: Ints, key: int, score: float) -> None:
    index, word = key & (len(scores) - 1), np.float64(score).view(np.int64)
    scores[index, 0], scores[index, 1] = key ^ word, word


@jit_no_refcount
def hash_family(keys: Ints, child: int, parents: Ints) -> int:
    key = keys[0, child]
    for a in range(len(parents)):
        key ^= keys[1, parents[a]]
    return key


@jit_no_refcount
def _read_entry(cache: Ints, key: int, coef_count: int, coef: Floats) -> FamilyFit:
    """Return the cached fit and copy its coefficients to `coef`. A miss has mixture index -1."""
    entry, capacity = cache[key & (len(cache) - 1)], cache.shape[1] - _HEADER_WIDTH
    # Each word is read once and enters the checksum, so an entry that another thread has only
    # partly written is a miss, and no lock is needed.
    score, sd, mixture_index, checksum = entry[1], entry[2], entry[3], entry[0]
    for a in range(min(coef_count, capacity)):
        word = entry[_HEADER_WIDTH + a]
        checksum ^= word
        if a < len(coef):
            coef[a] = np.int64(word).view(np.float64)
    is_hit = checksum ^ score ^ sd ^ mixture_index == key and len(coef) <= capacity
    return (
        np.int64(score).view(np.float64),
        np.int64(sd).view(np.float64),
        mixture_index if is_hit else -1,
    )


@jit_no_refcount
def _write_entry(cache: Ints, key: int, fit: FamilyFit, coef: Floats) -> None:
    entry = cache[key & (len(cache) - 1)]
    score, sd = np.float64(fit[0]).view(np.int64), np.float64(fit[1]).view(np.int64)
    entry[1], entry[2], entry[3], checksum = score, sd, fit[2], key ^ score ^ sd ^ fit[2]
    for a in range(min(len(coef), len(entry) - _HEADER_WIDTH)):
        entry[_HEADER_WIDTH + a] = word = np.float64(coef[a]).view(np.int64)
        checksum ^= word
    entry[0] = checksum


@jit_kernel
def get_family_fit(local_score: LocalScore, child: int, parents: Ints, coef: Floats) -> FamilyFit:
    """Return `fit_family` through the cache. Pass an empty `coef` to skip the coefficients."""
    design, cache = local_score.design, local_score.cache
    key = hash_family(local_score.keys, child, parents)
    fit = _read_entry(cache, key, len(parents) + 1, coef)
    if fit[2] >= 0:
        return fit
    fitted = np.empty(len(parents) + 1)
    fit = fit_family(design, local_score.mixtures, child, parents, fitted)
    _write_entry(cache, key, fit, fitted)
    for a in range(len(coef)):
        coef[a] = fitted[a]
    return fit


@jit_no_refcount
def get_linear_score(local_score: LocalScore, child: int, parents: Ints, empty: Floats) -> float:
    """Return the linear score in a kernel. A cache hit avoids the call to `get_family_fit`.

    `empty` is any array of length 0, since kernels without reference counts cannot allocate.
    """
    key = hash_family(local_score.keys, child, parents)
    score, _, mixture_index = _read_entry(local_score.cache, key, len(parents) + 1, empty)
    return score if mixture_index >= 0 else get_family_fit(local_score, child, parents, empty)[0]
