"""How often the outlier rule masks a cell, in corrupted and in clean heavy-tailed tables.

python -m benchmarks.studies.outliers
"""

import warnings

import numpy as np

from slimbayes import simulate
from slimbayes.data.preprocessing import prepare_dataset

SHAPES = [(30, 5), (200, 10), (2000, 10), (40, 300)]
REPEATS = 200


def simulate_table(rng, shape):
    (n_rows, n_columns), seed = shape, int(rng.integers(2**31))
    if n_columns > n_rows:
        values = simulate.factors(n_columns, n_rows, 3, random_state=seed).data
    else:
        values = simulate.dag(n_columns, n_rows, random_state=seed).data
    values = np.asarray(values)
    return (values - values.mean(0)) / values.std(0)


def build_corrupted_simulator(cells, change):
    def simulate_corrupted(rng, shape):
        values = simulate_table(rng, shape)
        values[cells] = change(values[cells])
        return values

    return simulate_corrupted


TABLES = {
    "One cell 20 standard deviations out": build_corrupted_simulator((0, 0), lambda _: 20),
    "One cell 100 standard deviations out": build_corrupted_simulator((0, 0), lambda _: 100),
    "One row 10 times as far from the mean": build_corrupted_simulator(0, lambda row: 10 * row),
    "One row 100 times as far from the mean": build_corrupted_simulator(0, lambda row: 100 * row),
    "No error: the same tables": simulate_table,
    "No error: Student t, 3 degrees": lambda rng, shape: rng.standard_t(3, shape),
    "No error: log-normal, σ = 2": lambda rng, shape: rng.lognormal(0, 2, shape),
    "No error: Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
}


def measure_masking_rate(simulator, shape):
    rng = np.random.default_rng(0)
    tables = (
        prepare_dataset(simulator(rng, shape), kind="factors")[1].values for _ in range(REPEATS)
    )
    return np.mean([np.isnan(values).any() for values in tables])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Rows × columns |", " | ".join(f"{n} × {d}" for n, d in SHAPES), "|")
    print("|---" * (len(SHAPES) + 1) + "|")
    for name, simulator in TABLES.items():
        print(
            f"| {name} |",
            " | ".join(f"{measure_masking_rate(simulator, s):.1%}" for s in SHAPES),
            "|",
        )
