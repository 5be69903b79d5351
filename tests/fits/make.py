"""Writes a saved fit to this directory: `python tests/fits/make.py NAME`.

The committed files test backward compatibility, so do not replace them: dag, factors and hybrid are
in format 1, and the others in format 2.
Each fit has a CSV file of held-out rows, with their log densities from before it was saved.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import slimbayes as sb

NAMES = ["<b>", "$x^$", "=A1", "a/b", "IL-1β", "_first"]
BRIEF = {"chains": 2, "draws": 20, "random_state": 0, "n_jobs": 1}


def rename_columns(problem):
    return problem.data.set_axis(NAMES, axis=1)


def build_dag():
    data = rename_columns(sb.simulate.dag(6, 300, edges_per_variable=1, random_state=0))
    data["batch"] = np.resize(["early", "late"], len(data))
    data.loc[data["batch"] == "late", "=A1"] += 2
    return sb.DAG(forbidden=[("<b>", "a/b")], **BRIEF), data, {"groups": "batch"}


def build_factors():
    problem = sb.simulate.smooth_factors(
        6, 25, 2, n_series=2, density=0.5, noise_sd=0.1, random_state=0
    )
    data = rename_columns(problem).assign(
        hour=np.asarray(problem.times), mouse=np.asarray(problem.series)
    )
    return sb.Factors(2, prior="gp", **BRIEF), data, {"times": "hour", "series": "mouse"}


def build_hybrid():
    problem = sb.simulate.dag(6, 400, edges_per_variable=0.5, n_hidden=1, random_state=0)
    return sb.Hybrid(1, **BRIEF), rename_columns(problem), {}


def create_mixed_table(row_count=500):
    """A table with a curve, a U shape, a varying spread and discrete columns at both ends."""
    rng = np.random.default_rng(0)
    age, dose = rng.uniform(20, 70, row_count), rng.uniform(-2, 2, row_count)
    region = rng.choice(["$x^$", "north", "south"], row_count)
    noise = rng.normal(size=(5, row_count))
    utility = np.outer(age - 45, [0.12, 0, -0.12]) + rng.gumbel(size=(row_count, 3))
    return pd.DataFrame({
        "age": age,
        "dose": dose,
        "region": region,
        "income": 20 + 10 * (region == "south") + 12 * np.tanh((age - 45) / 8) + 3 * noise[0],
        "response": dose**2 + 0.4 * noise[1],
        "spread": np.exp(0.8 * dose) * noise[2],
        "job": np.array(["a", "b", "c"])[utility.argmax(axis=1)],
        "cured": np.where(noise[3] > dose, "yes", "no"),
    })  # fmt: skip


def build_mixed():
    data = create_mixed_table()
    tiers = [["age", "dose", "region"], ["income", "response", "spread", "cured"], ["job"]]
    return sb.DAG(tiers=tiers, **BRIEF | {"draws": 50}), data, {}


def create_views():
    """Views of 120 samples, and their annotations. One factor is shared, and one is only in rna."""
    rng = np.random.default_rng(0)
    samples = pd.Index([f"s{index}" for index in range(120)], name="sample")
    shared, private = rng.laplace(size=(2, 120, 1)) / np.sqrt(2)
    rna = np.c_[shared * np.ones(6), private * np.ones(6)] + 0.4 * rng.normal(size=(120, 12))
    protein = shared * np.ones(5) + 0.4 * rng.normal(size=(120, 5))
    views = {
        "rna": pd.DataFrame(rna, samples).add_prefix("g"),
        "protein": pd.DataFrame(protein, samples).add_prefix("g").iloc[:19:-1],
    }
    subtype = np.where(shared[:, 0] > 0, "basal", "luminal")
    return views, pd.DataFrame({"subtype": subtype, "age": rng.uniform(30, 80, 120)}, samples)


def build_typed_factors():
    rng = np.random.default_rng(0)
    latent = rng.laplace(size=(150, 1)) + 0.6 * rng.normal(size=(150, 8))
    data = pd.DataFrame(latent).add_prefix("x").assign(age=rng.normal(size=150))
    data["x0"] += data["age"]
    data["x4"] = np.where(latent[:, 4] > 0, "yes", "no")
    data["x5"] = np.digitize(latent[:, 5], [-1, 0, 1])
    data["x6"] = rng.poisson(np.exp(0.5 * latent[:, 6]))
    data["x7"] = latent[:, 7].clip(min=-0.5)
    views = {"assay": list(data.columns[:4]), "clinic": list(data.columns[4:8])}
    model = sb.Factors(2, views=views, column_types={"x6": "count"}, **BRIEF)
    return model, data, {"covariates": "age"}


def build_views():
    return sb.Factors(3, **BRIEF | {"draws": 100}), create_views()[0], {}


BUILDERS = {
    "dag": build_dag,
    "factors": build_factors,
    "hybrid": build_hybrid,
    "mixed": build_mixed,
    "typed_factors": build_typed_factors,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", sb.ConvergenceWarning)
    for name in sys.argv[1:]:
        model, data, per_row = BUILDERS[name]()
        path = Path(__file__).with_name(f"{name}.nc")
        model.fit(data[3:], **per_row).save(path)
        rows = data[:3].assign(log_density=model.score_samples(data[:3]))
        rows.to_csv(path.with_suffix(".csv"), index=False)
