"""Draws docs/images/light_tunnel.png: the network of a light tunnel's lamps and infrared sensors.

python -m benchmarks.studies.tunnel_picture DATA_DIRECTORY
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import slimbayes as sb

FIGURE_PATH = Path(__file__).parents[2] / "docs" / "images" / "light_tunnel.png"
COLUMNS = ["red", "green", "blue", "current", "ir_1", "ir_2", "ir_3"]


def main() -> None:
    directory = Path(sys.argv[1]) / "chambers"
    model = sb.DAG(random_state=0).fit(pd.read_csv(directory / "observational.csv")[COLUMNS])
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(8.4, 3.6), layout="constrained")
    model.plot("network", ax=left)
    model.plot("probability", ax=right)
    figure.savefig(FIGURE_PATH, dpi=170)
    reference = pd.read_csv(directory / "edges.csv")
    print(model)
    print(model.against(reference[reference[["source", "target"]].isin(COLUMNS).all(axis=1)]))


if __name__ == "__main__":
    main()
