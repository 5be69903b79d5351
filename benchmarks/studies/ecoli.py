"""Regulator activities in E. coli under fixed, soft and learned loadings, and their comparison.

python -m benchmarks.studies.ecoli DATA_DIRECTORY
"""

import sys
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import slimbayes as sb

FIGURE = Path(__file__).parents[2] / "docs" / "images" / "ecoli.png"
# Twelve models in five folds each: short chains.
SHORT_RUN = {"chains": 2, "draws": 300}
ACETATE = ["CRP", "FadR", "IclR"]


def get_loading_options(network: pd.DataFrame) -> dict[str, dict]:
    return {
        "fixed": {"network": network, "network_mode": "fixed"},
        "soft": {"network": network},
        "learned": {},
    }


def compute_activity_correlations(fits: dict[str, sb.Factors]) -> pd.DataFrame:
    """Correlate each activity under fixed loadings with the soft one and the nearest factor."""
    fixed, learned = fits["fixed"].scores_, fits["learned"].scores_
    nearest = pd.DataFrame({name: fixed.corrwith(learned[name]).abs() for name in learned})
    columns = {"soft": fixed.corrwith(fits["soft"].scores_), "learned": nearest.max(axis=1)}
    return pd.DataFrame(columns).assign(nearest=nearest.idxmax(axis=1))


def get_acetate_activities(fit: sb.Factors) -> pd.DataFrame:
    """Return the activities of the acetate regulators at the first time and after two hours."""
    trajectories = fit.trajectories([5, 120]).set_index(["factor", "time"])
    return trajectories.loc[ACETATE]


def compare_models(expression: pd.DataFrame, network: pd.DataFrame) -> None:
    models = {
        f"{name} {prior}": sb.Factors(prior=prior, **options, **SHORT_RUN)
        for name, options in get_loading_options(network).items()
        for prior in ("adaptive", "gp")
    }
    print(sb.compare(models, expression, times="time"))
    fixed = get_loading_options(network)["fixed"] | SHORT_RUN
    kernels = ("rbf", "matern12", "matern32", "matern52", "periodic")
    models = {f"gp {name}": sb.Factors(prior="gp", kernel=name, **fixed) for name in kernels}
    print(
        sb.compare(models | {"tp rbf": sb.Factors(prior="tp", **fixed)}, expression, times="time")
    )


def main(directory: Path) -> None:
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    pd.set_option("display.precision", 2, "display.width", 120, "display.max_columns", 12)
    expression = pd.read_csv(directory / "ecoli" / "expression.csv")
    network = pd.read_csv(directory / "ecoli" / "connectivity.csv", index_col="gene")
    fits = {
        name: sb.Factors(prior="gp", random_state=0, **options).fit(expression, times="time")
        for name, options in get_loading_options(network).items()
    }
    for name, fit in fits.items():
        print(name, fit.diagnostics_, fit.factors().join(fit.length_scales_), sep="\n")
        print(*fit.check(), sep="\n")
    for name in ("fixed", "soft"):
        links = fits[name].network_links()
        status_counts = pd.crosstab(links["source"], links["status"], margins=True)
        print(
            name, get_acetate_activities(fits[name]), status_counts.loc[[*ACETATE, "All"]], sep="\n"
        )
    print(compute_activity_correlations(fits))
    fits["fixed"].plot("trajectories")
    plt.savefig(FIGURE, dpi=90)
    compare_models(expression, network)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
