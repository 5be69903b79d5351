"""The warnings that `fit` emits."""

import warnings

import numpy as np
import pandas as pd
import pytest

import slimbayes as sb
from slimbayes.base import MAX_DRAWS, _describe_convergence
from slimbayes.mcmc.diagnostics import Diagnostics


@pytest.mark.parametrize(
    "model", [sb.DAG(), sb.Factors(1, network=[("f", "a"), ("f", "b"), ("f", "absent")])]
)
def test_fit_emits_each_warning_of_check_once(model):
    walks = np.random.default_rng(0).normal(size=(300, 4)).cumsum(axis=0)
    table = pd.DataFrame(walks, columns=list("abcd")).assign(constant=1.0)
    model.set_params(chains=1, draws=8, n_jobs=1, random_state=0)
    with warnings.catch_warnings(record=True) as emitted:
        warnings.simplefilter("always")
        model.fit(table)
    messages = [str(warning.message) for warning in emitted]
    assert len(set(messages)) == len(messages)
    assert {finding.message for finding in model.check() if finding.level == "warning"} <= {
        *messages
    }
    categories = {warning.category for warning in emitted}
    assert categories == {sb.ConvergenceWarning, sb.DataWarning, sb.ModelWarning}
    assert {w.filename for w in emitted if w.category is sb.ModelWarning} == {__file__}


@pytest.mark.parametrize(
    ("requested", "equivalent", "expected"),
    [(10, 10, 2000), (5000, 5000, 20_000), (None, 3200, 7000), (MAX_DRAWS, MAX_DRAWS, None)],
)
def test_convergence_advice_exceeds_the_draws_already_sampled(requested, equivalent, expected):
    diagnostics = Diagnostics(rhat=2, draws=min(equivalent, 400), equivalent_draws=equivalent)
    [finding] = _describe_convergence(diagnostics, requested)
    assert f"draws={expected} " in finding.message if expected else "draws=" not in finding.message
