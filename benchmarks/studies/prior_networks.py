"""Recovery of regulator activities when 20% of a prior network's links are false.

python -m benchmarks.studies.prior_networks
"""

import warnings

import numpy as np
import pandas as pd

import slimbayes as sb
from slimbayes import simulate

REPEATS = 3


def compute_ulm_scores(data: pd.DataFrame, network: pd.DataFrame) -> pd.DataFrame:
    """decoupler's univariate linear model: the t value of each centred row on each regulator."""
    weights = network.pivot(index="target", columns="source", values="weight")
    weights = weights.reindex(data.columns).fillna(0)
    r = np.corrcoef(data - data.mean(), weights.T)[: len(data), len(data) :]
    return pd.DataFrame(r * np.sqrt((len(weights) - 2) / (1 - r**2)), data.index, weights.columns)


def measure_correlations(n_rows: int, seed: int) -> dict[str, float]:
    """Each method's mean correlation with the true activities, sign included."""
    problem = simulate.factors(200, n_rows, 10, density=0.08, random_state=seed)
    network = problem.prior_network(wrong=0.2, random_state=seed)
    estimates = {
        mode: sb.Factors(network=network, network_mode=mode, random_state=0)
        .fit(problem.data)
        .scores_
        for mode in ("soft", "fixed")
    }
    estimates["ULM"] = compute_ulm_scores(problem.data, network)
    return {name: scores.corrwith(problem.scores).mean() for name, scores in estimates.items()}


def main() -> None:
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    table = {
        n_rows: pd.DataFrame([measure_correlations(n_rows, seed) for seed in range(REPEATS)]).mean()
        for n_rows in (6, 12, 25, 100)
    }
    print(pd.DataFrame(table).T.rename_axis("rows").round(3))


if __name__ == "__main__":
    main()
