"""DoWhy caps SciPy, so CI runs this file in an environment of its own, with SLIMBAYES_DOWHY set."""

import os
from importlib.util import find_spec

import handmade
import numpy as np
import pandas as pd
import pytest

import slimbayes as sb

pytestmark = pytest.mark.skipif(
    not find_spec("dowhy") and not os.environ.get("SLIMBAYES_DOWHY"), reason="needs DoWhy"
)
EDGES = {(0, 1): (1, 0.5), (0, 2): (1, 0.5), (1, 2): (1, 0.5)}


def build_causal_model(hidden=(), undecided=()):
    from dowhy import CausalModel

    age, noise, rest, lone = np.random.default_rng(0).normal(size=(4, 2000))
    dose = age + noise
    data = pd.DataFrame({"age": age, "dose": dose, "pain": 3 * age - 2 * dose + rest, "lone": lone})
    fit = sb.Hybrid()._set_posterior(handmade.network(list(data), EDGES, hidden, undecided))
    return CausalModel(data, treatment="dose", outcome="pain", graph=fit.to_networkx())


def test_dowhy_adjusts_for_the_common_cause_in_the_graph():
    model = build_causal_model()
    estimand = model.identify_effect()
    assert estimand.get_backdoor_variables() == ["age"]
    estimate = model.estimate_effect(estimand, "backdoor.linear_regression")
    assert estimate.value == pytest.approx(-2, abs=0.1)


@pytest.mark.filterwarnings("ignore:.*assumed unobserved")
def test_dowhy_sees_a_hidden_cause_as_unobserved():
    assert build_causal_model(hidden=[(1, 2)]).identify_effect().estimands["backdoor"] is None


@pytest.mark.filterwarnings("ignore:.*assumed unobserved")
def test_dowhy_does_not_identify_an_undecided_edge():
    assert build_causal_model(undecided=[(1, 2)]).identify_effect().estimands["backdoor"] is None
