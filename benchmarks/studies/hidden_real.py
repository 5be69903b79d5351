"""Hybrid on the Sachs cells, and on the light tunnel with its three lamps withheld.

python -m benchmarks.studies.hidden_real DATA_DIRECTORY [sachs|tunnel]
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import slimbayes as sb

LAMPS = ["red", "green", "blue"]


def fit_and_print(table: pd.DataFrame, reference: pd.DataFrame, **per_row) -> sb.Hybrid:
    for model_class in (sb.DAG, sb.Hybrid):
        model = model_class(draws=200, random_state=0).fit(table, **per_row)
        print(model_class.__name__, model.against(reference).counts, model.diagnostics_, sep="\n  ")
    print("  findings:", *(finding.kind for finding in model.check()))
    print(model.loading_probability_.round(2).loc[lambda each: each.max(axis=1) > 0.1])
    print(model.against(reference).edges.query("outcome != 'missed'").round(2).to_string())
    return model


def run_sachs(directory: Path) -> None:
    """Fit the 1755 observational cells, untransformed."""
    cells = pd.read_csv(directory / "sachs" / "data.csv").head(1755)
    fit_and_print(cells, pd.read_csv(directory / "sachs" / "edges_sachs17.csv"), groups="condition")


def run_tunnel(directory: Path) -> None:
    table = pd.read_csv(directory / "chambers" / "observational.csv")
    edges = pd.read_csv(directory / "chambers" / "edges.csv")
    model = fit_and_print(table.drop(columns=LAMPS), edges[~edges["source"].isin(LAMPS)])
    has_lamp_parent = model.confounding_probability_.index.isin(
        edges[edges["source"].isin(LAMPS)]["target"]
    )
    truth, found = (
        np.triu(np.outer(has_lamp_parent, has_lamp_parent), 1),
        np.triu(model.confounding_probability_ > 0.5),
    )
    print(f"Pairs that share a lamp: {(truth & found).sum()} of {truth.sum()} found,", end=" ")
    print(f"and {(found & ~truth).sum()} others.")
    scores, lamps = model.scores_.to_numpy(), table[LAMPS] - table[LAMPS].mean()
    residuals = lamps - scores @ np.linalg.lstsq(scores, lamps)[0]
    print(
        "Variance of each lamp that the scores explain:",
        (1 - residuals.var() / lamps.var()).to_dict(),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, study in {"sachs": run_sachs, "tunnel": run_tunnel}.items():
        if name in (sys.argv[2:] or [name]):
            study(Path(sys.argv[1]))
