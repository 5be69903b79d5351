"""The rows of each group, and the prior on what a group changes."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from slimbayes.data.column_types import LEVEL_TYPES
from slimbayes.data.interventions import find_named_targets
from slimbayes.data.schema import Dataset, Schema
from slimbayes.experiments.change_kernels import (
    CUT,
    MEAN,
    SLOPES,
    UNCHANGED,
    ChangeOptions,
    FamilyPrior,
)
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles

#: The role of a variable in a group: the group names no target, or it names one and the variable
#: is neither that nor its child, or it is a child, or the target.
UNNAMED, OFF_TARGET, CHILD, TARGET = range(4)
#: The prior probability that an experiment changes any variable but its targets and their children.
OFF_TARGET_PROBABILITY = 0.05
_MAX_UNNAMED_RATE, _CHILD_RATE, _TARGET_RATE = 0.2, 0.5, 0.9
# The probability of each change, given that there is one: [kind, whether the scale changes].
_SOFT_WEIGHTS = np.array([[0, 0.15], [0.35, 0.15], [0.02, 0.03], [0.15, 0.15]])
_TARGET_WEIGHTS = np.array([[0, 0.05], [0.2, 0.2], [0.1, 0.3], [0.05, 0.1]])
# With more parents, either one slope changes or all do.
_MAX_ENUMERATED_PARENTS = 4
#: Further parents share the last bit of a mask.
MAX_PARENT_BITS = 62
_BATCH_ROW, _REFERENCE_ROW = TARGET + 1, TARGET + 2
_MAX_CACHE_SIZE = 20_000_000  # floats

Value = TypeVar("Value")

# Compiled code holds only a model's key, which `get_change_model` resolves.
_MODELS: WeakValueDictionary[int, ChangeModel] = WeakValueDictionary()


@dataclass(frozen=True)
class ChangePrior:
    """What the pilot learns about the groups.

    Attributes
    ----------
    probability : (roles, kinds, 2)
        Of each change; the last axis is whether the scale changes.
    is_batch : (groups,)
        Every variable has its own intercept in these groups, so their means orient no edge.
    gain : (groups, variables), or None if it is 1 throughout
        The factor that the linear form divides a column by, so that it orients no edge either.
    families
        The cache of `ChangeModel.get_family_prior`.
    """

    probability: Floats
    is_batch: Mask
    gain: Floats | None = None
    families: dict[Hashable, FamilyPrior] = field(init=False, default_factory=dict)

    @cached_property
    def log_tables(self) -> Floats:
        """[has levels, has parents]: `probability`, followed by a batch's and the reference's."""
        table = np.concatenate([self.probability, np.zeros((2, *self.probability.shape[1:]))])
        table[_BATCH_ROW] = self.probability[UNNAMED]
        _merge_kinds(table[_BATCH_ROW], [UNCHANGED])
        table[_REFERENCE_ROW, UNCHANGED, 0] = 1
        tables = np.array([[table] * 2] * 2)
        for row in {*range(len(table))} - {TARGET}:  # a variable with levels changes only its mean
            by_levels = tables[1, :, row]
            by_levels[..., 0], by_levels[..., 1] = by_levels.sum(axis=-1), 0
            _merge_kinds(by_levels, [CUT, SLOPES])
        _merge_kinds(tables[:, 0], [CUT, SLOPES])
        return np.log(tables, where=tables > 0, out=np.full(tables.shape, -np.inf))


def _merge_kinds(probability: Floats, kinds: list[int]) -> None:
    """Move the mass of `kinds` to MEAN, in place; `probability` ends with the axes (kinds, 2)."""
    probability[..., MEAN, :] += probability[..., kinds, :].sum(axis=-2)
    probability[..., kinds, :] = 0


@dataclass(frozen=True, eq=False)
class ChangeModel:
    """The groups of the rows of one design matrix.

    Attributes
    ----------
    group : (rows,)
    rows, starts
        The rows that enter any equation, sorted by group, and the offset of each group in them.
    reference
        The group whose equations the others are compared with.
    is_named : (groups, variables)
    has_levels : (variables,)
        The mean of such a variable determines its spread, so only a named target changes its scale.
    cache
        Holds the terms of the score that depend on neither `prior.probability` nor the temperature.
    key
        Identifies the model in compiled code, and salts the keys of its cached scores.
    """

    group: Ints
    rows: Ints
    starts: Ints
    reference: int
    is_named: Mask
    has_levels: Mask
    prior: ChangePrior
    inverse_temperature: float = 1.0
    cache: dict[Hashable, Any] = field(default_factory=dict)
    key: int = field(init=False, default_factory=lambda: 1 + secrets.randbits(62))

    def __post_init__(self) -> None:
        _MODELS[self.key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy keeps the registered model of its key alive, or takes its place."""
        vars(self).update(state)
        if (registered := _MODELS.setdefault(self.key, self)) is not self:
            vars(self)["_registered"] = registered

    @property
    def group_count(self) -> int:
        return len(self.is_named)

    @cached_property
    def default_prior(self) -> ChangePrior:
        return create_default_prior(*self.is_named.shape)

    @cached_property
    def unit_factors(self) -> Floats:
        """The tail factor of each group under Gaussian noise."""
        return np.ones(self.group_count)

    @cached_property
    def row_gains(self) -> Singles | None:
        """`prior.gain` as (variables, rows)."""
        gain = self.prior.gain
        return None if gain is None else gain.T.astype(np.float32).take(self.group, axis=1)

    @cached_property
    def _group_roles(self) -> Ints:
        return np.where(self.is_named.any(axis=1), OFF_TARGET, UNNAMED)

    @cached_property
    def adjustment_prior(self) -> ChangePrior:
        """The default rates with the pilot's batches, by which a response is adjusted."""
        return ChangePrior(self.default_prior.probability, self.prior.is_batch)

    @cached_property
    def targets(self) -> set[int]:
        return set(np.flatnonzero(self.is_named.any(axis=0)).tolist())

    def get_anchor(self, child: int) -> int:
        """Return the group that has the shared equation: the reference, unless it names `child`."""
        if not self.is_named[self.reference, child]:
            return self.reference
        return int((np.diff(self.starts) * ~self.is_named[:, child]).argmax())

    def list_named_rows(self, child: int) -> Ints:
        """Return the rows of the groups that name `child` as their target."""
        return self.rows[self.is_named[self.group[self.rows], child]]

    def get_roles(self, child: int, parents: Ints) -> Ints:
        """Return the role of `child` in each group. A lagged parent is not a named target."""
        is_child = self.is_named[:, parents[parents < self.is_named.shape[1]]].any(axis=1)
        return np.where(self.is_named[:, child], TARGET, self._group_roles + is_child)

    def get_family_prior(self, prior: ChangePrior, child: int, parents: Ints) -> FamilyPrior:
        key = child, len(parents) > 0, *(p for p in parents.tolist() if p in self.targets)
        if (family_prior := prior.families.get(key)) is None:
            row = np.where(prior.is_batch, _BATCH_ROW, self.get_roles(child, parents))
            row[self.get_anchor(child)] = _REFERENCE_ROW
            table = prior.log_tables[int(self.has_levels[child]), int(len(parents) > 0)]
            if len(prior.families) * self.group_count > _MAX_CACHE_SIZE:
                prior.families.clear()
            family_prior = prior.families[key] = FamilyPrior(table, row)
        return family_prior

    def get_cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()` through `cache`."""
        if (value := self.cache.get(key)) is None:
            if len(self.cache) * (self.group_count + 100) > _MAX_CACHE_SIZE:
                self.cache.clear()
            value = self.cache[key] = compute()
        return cast(Value, value)


def get_change_model(key: int) -> ChangeModel:
    return _MODELS[key]


def create_change_model(
    schema: Schema, dataset: Dataset, is_usable: Mask, shifted_groups: Ints,
    prior: ChangePrior | None,
) -> ChangeModel:  # fmt: skip
    """`is_usable` marks the rows of `dataset` that enter any equation."""
    group, group_count = dataset.group, len(schema.groups)
    rows = np.flatnonzero(is_usable)
    rows = rows[np.argsort(group[rows], kind="stable")]
    starts = np.searchsorted(group[rows], np.arange(group_count + 1))
    is_named = find_named_targets(schema, group, dataset.intervened)
    reference = int(np.setdiff1d(np.arange(group_count), shifted_groups)[0])
    has_levels = np.isin(schema.column_types, LEVEL_TYPES)
    prior = prior or create_default_prior(*is_named.shape)
    return ChangeModel(group, rows, starts, reference, is_named, has_levels, prior)


def create_default_prior(group_count: int, variable_count: int) -> ChangePrior:
    """A group without a named target is expected to change about one variable."""
    unnamed_rate = min(_MAX_UNNAMED_RATE, 1 / variable_count)
    rates = unnamed_rate, OFF_TARGET_PROBABILITY / variable_count, _CHILD_RATE, _TARGET_RATE
    probability = np.array([_SOFT_WEIGHTS] * TARGET + [_TARGET_WEIGHTS])
    probability *= np.reshape(rates, (-1, 1, 1))
    probability[:, UNCHANGED, 0] = 1 - np.array(rates)
    return ChangePrior(probability, np.zeros(group_count, bool))


@cache
def list_options(parent_count: int) -> ChangeOptions:
    """The number of changed slopes is uniform, and so is their choice given that number."""
    count = min(parent_count, MAX_PARENT_BITS)
    if not count:
        return ChangeOptions(np.array([UNCHANGED, MEAN]), np.zeros(2, np.int64), np.zeros(2))
    is_enumerated = count <= _MAX_ENUMERATED_PARENTS
    subsets = range(1, 2**count - 1) if is_enumerated else [1 << a for a in range(count)]
    masks = [2**count - 1, *subsets]
    size_count = count if is_enumerated else 2
    log_weights = [-math.log(size_count * math.comb(count, mask.bit_count())) for mask in masks]
    return ChangeOptions(
        np.array([UNCHANGED, MEAN, CUT] + [SLOPES] * len(masks)),
        np.array([0] * SLOPES + masks),
        np.array([0.0] * SLOPES + log_weights),
    )
