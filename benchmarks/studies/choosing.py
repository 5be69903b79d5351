"""Compare network and factor models of the Sachs cells, raw and log-transformed.

python -m benchmarks.studies.choosing DATA_DIRECTORY
"""

import sys
from pathlib import Path

import pandas as pd

import slimbayes as sb

OBSERVATIONAL_CELLS = 1755


def main(directory: Path) -> None:
    cells = pd.read_csv(directory / "sachs" / "data.csv").head(OBSERVATIONAL_CELLS)
    textbook = pd.read_csv(directory / "sachs" / "edges_sachs17.csv")
    models = {}
    for scale, log in (("raw", False), ("log", True)):
        models[f"dag, {scale}"] = sb.DAG(log=log)
        models[f"textbook, {scale}"] = sb.DAG(structure=textbook, log=log)
        models[f"factors, {scale}"] = sb.Factors(log=log)
    pd.set_option("display.precision", 1, "display.width", 120, "display.max_columns", 12)
    print(sb.compare(models, cells, cv=0.2, groups="condition"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
