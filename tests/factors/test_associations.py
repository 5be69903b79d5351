"""Correlations of factors with annotations, and the matching of annotations to rows."""

import anndata
import numpy as np
import pandas as pd
import pytest
import saved
from fits import make
from hypothesis import given
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.data.annotations import align_annotations
from slimbayes.factors.associations import compute_correlations

ANNOTATIONS = make.create_views()[1]


@given(st.integers(0, 999), st.integers(6, 30))
def test_interval_equals_an_explicit_jackknife(seed, count):
    from scipy import stats

    scores, values = np.random.default_rng(seed).exponential(size=(2, count))
    z = np.arctanh(np.corrcoef(scores, values)[0, 1])
    deleted = [np.corrcoef(np.delete([scores, values], row, 1))[0, 1] for row in range(count)]
    margin = stats.t(count - 2).ppf(0.95) * np.sqrt((count - 1) * np.arctanh(deleted).var())
    actual = compute_correlations(scores[:, None], values, 0.9)[0, :3]
    np.testing.assert_allclose(actual, np.tanh([z, z - margin, z + margin]), atol=1e-9)


@pytest.mark.parametrize(("correlation", "level_count"), [(0.5, None), (0, 40), (0, 6)])
def test_intervals_have_nominal_coverage(correlation, level_count):
    """Continuous annotations, and levels whose rows have three times the spread of the others."""
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(100):
        values, noise = rng.normal(size=100), rng.normal(size=(100, 10))
        scores = correlation * values[:, None] + np.sqrt(1 - correlation**2) * noise
        if level_count:
            values = (np.arange(100) < level_count).astype(float)
            scores = noise * (1 + 2 * values[:, None])
        _, lower, upper, _ = compute_correlations(scores, values, 0.9).T
        is_covered += list((lower < correlation) & (correlation < upper))
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.04)


def test_table_has_the_correlation_of_each_column_and_level():
    model = saved.fit_views()
    annotations = ANNOTATIONS.assign(site=list("abc") * 40)
    annotations.loc[annotations.index[:10], ["age", "site"]] = np.nan
    table = model.associate_factors(annotations)
    assert len(table) == model.scores_.shape[1] * 5
    assert (table.loc[0, "variable"], table.loc[0, "level"]) == ("subtype", "luminal")
    assert table.loc[0, "q_value"] < 1e-6
    assert (table.loc[table["variable"] != "subtype", "q_value"] > 0.05).all()
    for row in table.itertuples():
        column = annotations[row.variable].dropna()
        values = column if row.level is None else (column == row.level).astype(float)
        assert row.correlation == pytest.approx(model.scores_[row.factor].corr(values), abs=1e-6)
        assert row.n_rows == len(column)


def test_rows_are_matched_by_label():
    model = saved.fit_views()
    expected = model.associate_factors(ANNOTATIONS)
    for table in (
        ANNOTATIONS[::-1],
        ANNOTATIONS[::-1].reset_index(),
        ANNOTATIONS.reset_index(drop=True),
    ):
        pd.testing.assert_frame_equal(model.associate_factors(table), expected)
    with pytest.warns(sb.DataWarning, match="lacks the rows 's0'"):
        assert set(model.associate_factors(ANNOTATIONS[1:])["n_rows"]) == {119}


def test_default_index_is_matched_by_label_only_for_a_selection_of_rows():
    table = pd.DataFrame({"value": [10, 11, 12, 13]})
    assert align_annotations(table, pd.Index([3, 1]))["value"].tolist() == [13, 11]
    with pytest.raises(ValueError, match="cannot be matched"):
        align_annotations(table, pd.Index([3, 1, 0, 2]))


def test_unusable_column_is_named():
    table = ANNOTATIONS.assign(note=[f"text {index}" for index in range(120)], constant=1)
    with pytest.warns(sb.DataWarning, match="'note' is neither.*'constant' varies in too few"):
        assert set(saved.fit_views().associate_factors(table)["variable"]) == {"subtype", "age"}


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        (ANNOTATIONS.rename(index=str.upper), "None of the rows"),
        (ANNOTATIONS.rename(index=str.upper).reset_index(), "None of the rows"),
        (ANNOTATIONS.rename(index={"s1": "s0"}), "more than one row labelled 's0'"),
        (ANNOTATIONS.reset_index(drop=True)[:50], "The 50 rows of the annotation table"),
        (ANNOTATIONS.assign(age=1)["age"], "No annotation can be related"),
        ("subtype", "only a fit to AnnData or MuData has obs"),
    ],
)
def test_invalid_annotations_are_refused(annotations, message):
    with pytest.raises(ValueError, match=message):
        saved.fit_views().associate_factors(annotations)


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_obs_columns_can_be_named_and_are_not_saved(tmp_path):
    adata = anndata.AnnData(make.create_views()[0]["rna"], obs=ANNOTATIONS.copy())
    model = sb.Factors(2, **make.BRIEF).fit(adata)
    expected = model.associate_factors(ANNOTATIONS)
    pd.testing.assert_frame_equal(model.associate_factors(["subtype", "age"]), expected)
    pd.testing.assert_frame_equal(model.associate_factors(adata), expected)
    model.report(tmp_path / "report.html", groups="subtype", annotations="age")
    assert ">luminal<" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(ValueError, match="Did you mean 'subtype'"):
        model.plot("scores", groups="subtypes")
    model.save(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="a saved fit does not store it"):
        sb.load(tmp_path / "fit.nc").plot("scores", groups="subtype")
