"""Coverage of GP factors' bands at held-out times, and identification by length scale alone.

python -m benchmarks.studies.curves
"""

import warnings

import numpy as np
import pandas as pd

import slimbayes as sb
from slimbayes import simulate

REPEATS = 10
TIMES = 120


def measure_coverage(seed: int) -> dict[str, float]:
    """The fraction of true values inside the 90% band, at three kinds of held-out time."""
    problem = simulate.smooth_factors(30, TIMES, 2, length_scales=[0.03, 0.1], random_state=seed)
    index = np.arange(TIMES)
    kinds = {"between times": (index % 6 == 3) & (index < 110), "in a gap": abs(index - 50) < 8}
    kinds["past the end"] = index >= 110
    is_training = ~np.any(list(kinds.values()), axis=0)
    fit = sb.Factors(4, prior="gp", random_state=0).fit(
        problem.data[is_training], times=problem.times[is_training]
    )
    truth = (problem.scores - problem.scores[is_training].mean()) / problem.scores[is_training].std(
        ddof=0
    )
    trajectories, inside = fit.trajectories(problem.times).set_index("factor"), []
    for _, values in truth.items():
        correlation = fit.scores_.corrwith(values)
        match = correlation.abs().idxmax()
        values, band = values.to_numpy() * np.sign(correlation[match]), trajectories.loc[match]
        inside.append((band["lower"] <= values) & (values <= band["upper"]))
    return {kind: np.mean(np.array(inside)[:, is_held_out]) for kind, is_held_out in kinds.items()}


def measure_dense_score_error(seed: int) -> dict[str, float]:
    """The error of the scores when both factors are Gaussian and load on every variable."""
    problem = simulate.smooth_factors(
        20, 200, 2, length_scales=[0.008, 0.05], density=1.0, random_state=seed
    )
    gp_fit = sb.Factors(2, prior="gp", random_state=0).fit(problem.data, times=problem.times)
    independent_fit = sb.Factors(2, prior="gaussian", random_state=0, draws=300).fit(problem.data)
    return {
        "with times": problem.score_error(gp_fit.scores_),
        "without times": problem.score_error(independent_fit.scores_),
    }


def main() -> None:
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    for study in (measure_coverage, measure_dense_score_error):
        table = pd.DataFrame([study(seed) for seed in range(REPEATS)])
        print(study.__doc__, table.agg(["mean", "sem"]).round(3), sep="\n")


if __name__ == "__main__":
    main()
