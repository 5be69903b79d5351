"""Each variant of a file gives the clean file's table, or an error that names the cause."""

import csv
import gzip
import io

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from slimbayes import DataWarning, read_table
from slimbayes.data.edge_lists import parse_edge_list
from slimbayes.io import side_files

pytestmark = pytest.mark.filterwarnings("error")
CLEAN = """\
site,dose µg,count,mass
Zürich,0.13,23231,2429.18
None,-0.135,55423,
Zürich,1.64,68788,4670.22
Malmö,0.1,592,1788.98
"""
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)
EXPECTED = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values=[""])
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def save_file(tmp_path):
    def write_file(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "excel unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "excel on windows": EUROPEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("23231", "23.231").replace("2429", "2.429"),
    "thousands commas": CLEAN.replace("23231", '"23,231"').replace("2429.18", '"2,429.18"'),
    "declared separator": "sep=;\n" + EUROPEAN,
    "padded": CLEAN.replace(",", " , "),
    "stray separators": CLEAN.replace("\n", ",\n") + ",,,,\n",
    "stray separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "blank rows": "\n" + HEADER + "  \n" + BODY.replace("\n", "\n,,,\n"),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "commented header": "# " + CLEAN,
    **{na: CLEAN.replace("55423,", f"55423,{na}") for na in ("NA", "n/a", "#N/A", ".", "NULL")},
}
ANNOUNCED = {
    "starts on line 3": "Results of the study,,,\n\n" + CLEAN,
    "starts on line 4": "Exported,2024\nBy the reader, version 2\n# a, b, c, d\n" + CLEAN,
    "starts on line 2": "Place,Values,,\n" + CLEAN,
    "holds units": HEADER + ",µg,n,g\n" + BODY,
    r"\('Total'\) is a total": CLEAN + "Total,1.735,148034,8888.38\n",
    "is a total or a note": CLEAN + "\nSource: the lab\n",
}


@pytest.mark.parametrize("variant", SAME)
def test_same_table(save_file, variant):
    pd.testing.assert_frame_equal(read_table(save_file(SAME[variant])), EXPECTED)


@pytest.mark.parametrize("message", ANNOUNCED)
def test_same_table_with_a_warning(save_file, message):
    with pytest.warns(DataWarning, match=message):
        pd.testing.assert_frame_equal(read_table(save_file(ANNOUNCED[message])), EXPECTED)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "Malmö,0.2", "t.csv", "Line 6 has 2 cell.*cut short"),
        (CLEAN + "Malmö,0,2,5,6\n", "t.csv", "Line 6 has 5 cell"),
        (CLEAN.replace("None", '"None'), "t.csv", "Line 3.*quotation mark"),
        ("a;b\n1,234;5\n2,345;6\n", "t.csv", "'a', '1,234' may have.*--decimal"),
        ("a;b\n1,5;5\n2.5;6\n", "t.csv", "'a' has both '2.5' and '1,5'"),
        ("1.5,2.5,4\n3.1,0.2,5\n", "t.csv", "--header or --no-header"),
        ("", "t.csv", "empty"),
        (gzip.compress(CLEAN.encode())[:-12], "t.csv.gz", "cannot be read"),
        (bytes(range(256)) * 9, "t.rds", "not a table"),
        (CLEAN, "t.xlsx", "workbook cannot be read"),
        (CLEAN, "t.parquet", "Parquet"),
        (CLEAN, "t.h5ad", "cannot be read"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_refusals_name_the_file_and_the_cause(save_file, content, name, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_table(save_file(content, name))


def test_options_resolve_ambiguity(save_file):
    path = save_file("a;b\n1,234;5\n2,345;6\n")
    assert read_table(path, decimal=",").a.tolist() == [1.234, 2.345]
    assert read_table(path, decimal=".").a.tolist() == [1234, 2345]
    path = save_file("1.5,2.5,4\n3.1,0.2,5\n")
    assert read_table(path, header=True).shape == (1, 3)
    assert read_table(path, header=False).shape == (2, 3)
    assert list(read_table(save_file("вес,рост\n1,2\n".encode("cp1251")), encoding="cp1251")) == [
        "вес",
        "рост",
    ]


@pytest.mark.parametrize("title", ["My data", "Year,2024", "Title\nYear,2024"])
@pytest.mark.parametrize("table", ["a,b\n1,2\n3,4\n5,1\n", "a,b,c\n1,2,3\n4,5,6\n7,8,0\n"])
def test_title_above_a_narrow_table(save_file, title, table):
    with pytest.warns(DataWarning, match="starts on line"):
        assert read_table(save_file(f"{title}\n{table}")).equals(pd.read_csv(io.StringIO(table)))


def test_invalid_cell_is_kept_for_the_message(save_file):
    table = read_table(save_file(EUROPEAN.replace("1,64", "about 2")))
    assert table["dose µg"].tolist() == ["0.13", "-0.135", "about 2", "0.1"]


def test_labels_stay_text(save_file):
    assert read_table(save_file("g,x\n1.1,1\n1.10,2\n"), labels="g").g.tolist() == ["1.1", "1.10"]


def test_a_group_named_total_is_data(save_file):
    assert (
        len(read_table(save_file("g,x,y\ntotal,1,2\nfree,2,3\ntotal,3,1\nfree,0,2\ntotal,5,5\n")))
        == 5
    )


@pytest.mark.parametrize(
    "text",
    [
        '"a" "b c"\n"s 1" 1.5 NA\n"s 2" 3 4\n',
        '"","a","b c"\n"s 1",1.5,NA\n"s 2",3,4\n',
        "a\tb c\ns 1\t1.5\tNA\ns 2\t3\t4\n",
        '        a   "b c"\n"s 1"   1.5    NA\n"s 2"   3       4\n',
    ],
    ids=["write.table", "write.csv", "unquoted", "aligned"],
)
def test_row_names_as_r_writes_them(save_file, text):
    expected = pd.DataFrame({"a": [1.5, 3], "b c": [np.nan, 4]}, ["s 1", "s 2"])
    pd.testing.assert_frame_equal(read_table(save_file(text)), expected)


def test_header_with_an_empty_cell_above_sparse_rows(save_file):
    with pytest.warns(DataWarning, match="called 'column 3'"):
        table = read_table(save_file("a,b,,d\n1,,,\n1,2,3,4\n5,6,7,8\n"))
    assert table.shape == (3, 4)


def test_repeated_times_as_a_header(save_file):
    table = read_table(
        save_file("gene,0,0,5,5\na,0.1,0.4,0.2,0.5\nb,1.5,0.2,3.1,1\n"), transpose=True
    )
    assert (list(table.index), list(table.columns)) == ([0, 0, 5, 5], ["a", "b"])


def test_no_header_loses_no_row(tmp_path):
    values = np.random.default_rng(0).normal(size=(5, 4))
    np.savetxt(tmp_path / "t.txt", values)
    with pytest.warns(DataWarning, match="V1, V2"):
        np.testing.assert_array_equal(read_table(tmp_path / "t.txt"), values)
    pd.DataFrame(values).to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_array_equal(read_table(tmp_path / "t.csv"), values)


@pytest.mark.parametrize("suffix", [".csv.gz", ".CSV", ".xlsx", ".parquet", ".feather"])
def test_formats(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    writer = {".xlsx": "to_excel", ".parquet": "to_parquet", ".feather": "to_feather"}
    options = {} if suffix == ".feather" else {"index": False}
    getattr(EXPECTED, writer.get(suffix, "to_csv"))(path, **options)
    pd.testing.assert_frame_equal(read_table(path), EXPECTED)
    assert list(read_table(path, ignore=["count", "site"])) == ["dose µg", "mass"]
    with pytest.raises(ValueError, match="Did you mean 'mass'"):
        read_table(path, ignore="Mas")


def test_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["see the next sheet"]}).to_excel(book, sheet_name="n", index=False)
        EXPECTED.to_excel(book, sheet_name="one", index=False, startrow=2, startcol=1)
        EXPECTED[:3].to_excel(book, sheet_name="two", index=False)
    with pytest.warns(DataWarning, match="'one' was read, not 'two'"):
        pd.testing.assert_frame_equal(read_table(tmp_path / "t.xlsx"), EXPECTED)
    assert len(read_table(tmp_path / "t.xlsx", sheet="two")) == 3


def test_h5ad(tmp_path):
    counts = EXPECTED[["dose µg", "count"]].astype(float).rename(index=str)
    data = anndata.AnnData(counts, obs=EXPECTED[["site", "mass"]].rename(index=str))
    data.layers["twice"] = sparse.csr_matrix(2 * counts)
    data.write_h5ad(tmp_path / "t.h5ad")
    table = read_table(tmp_path / "t.h5ad", layer="twice", labels="site")
    assert table.to_dict() == (2 * counts).assign(site=EXPECTED.site.to_numpy()).to_dict()


def test_genes_in_rows(save_file, tmp_path):
    text = "gene,note,s1,s2,s3\ncondition,,a,a,b\nTP53,guard,1.5,2,NA\nMYC,,3,4,5\nGAPDH,x,1,1,2\n"
    table = read_table(save_file(text), transpose=True, ignore=["note", "GAPDH"])
    columns = {"condition": ["a", "a", "b"], "TP53": [1.5, 2, np.nan], "MYC": [3, 4, 5]}
    pd.testing.assert_frame_equal(table, pd.DataFrame(columns, ["s1", "s2", "s3"]))
    table.iloc[:, 1:].T.reset_index().to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet", transpose=True).equals(table.iloc[:, 1:] * 1.0)


def test_batches_are_concatenated(save_file, monkeypatch):
    monkeypatch.setattr("slimbayes.io.grid._CELLS_PER_BATCH", 12)
    pd.testing.assert_frame_equal(read_table(save_file(CLEAN)), EXPECTED)


NAMES = st.from_regex(r"[A-Za-zβ][A-Za-z0-9 ,;|'\"/()<=-]{0,8}[a-z]x", fullmatch=True)


@settings(max_examples=150)
@given(
    names=st.lists(NAMES, min_size=2, max_size=5, unique=True),
    row_count=st.integers(3, 30),
    dialect=st.sampled_from(
        [(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (" ", ".")]
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    index=st.booleans(),
    seed=st.integers(0, 99),
)
def test_pandas_csv_round_trip(tmp_path_factory, names, row_count, dialect, quoting, index, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(0, 50, (row_count, len(names))).round(2), columns=names)
    table.iloc[rng.integers(row_count), rng.integers(len(names))] = np.nan
    path, (separator, decimal) = tmp_path_factory.mktemp("t") / "t.csv", dialect
    missing = "NA" if separator == " " else ""
    table.to_csv(path, sep=separator, decimal=decimal, quoting=quoting, index=index, na_rep=missing)
    pd.testing.assert_frame_equal(read_table(path), table)


@pytest.mark.parametrize("transpose", [False, True])
def test_wide_file_with_decimal_commas_is_converted_column_by_column(tmp_path, transpose):
    values = np.random.default_rng(0).normal(0, 50, (150, 300)).round(2)
    table = pd.DataFrame(values).add_prefix("g").add_prefix("s", axis=0).mask(values > 100)
    table["g5"] = np.arange(150)
    cells = table.astype(str).replace(r"\.", ",", regex=True)
    cells.loc["s7", "g200"] = "oops"
    (cells.T if transpose else cells).to_csv(tmp_path / "wide.csv", sep=";")
    actual = read_table(tmp_path / "wide.csv", transpose=transpose)
    assert actual.pop("g200")["s7"] == "oops"
    pd.testing.assert_frame_equal(actual, table.drop(columns="g200"))


def test_real_files_match_pandas(shared_data):
    for name in ("sachs/data.csv", "srbct/expression.csv", "tcell/expression.csv"):
        expected = pd.read_csv(shared_data / name)
        pd.testing.assert_frame_equal(read_table(shared_data / name), expected, rtol=1e-14, atol=0)


def test_targets(save_file):
    text = "Targets;;\nnote;Condition;Target\n;NA;none\n;1.10;mek\nx;1.10;erk, akt\n;ctrl;\n"
    with pytest.warns(DataWarning, match="starts on line 2"):
        targets = side_files.read_targets(save_file(text), "condition", pd.Index(["mek", "erk"]))
    assert targets == {"NA": [], "1.10": ["mek", "erk", "akt"], "ctrl": []}


def test_edges_tiers_and_priors(save_file):
    edges = side_files.read_edges(save_file("target,source,why\n007,'=A1,\nNA,total,x\n"))
    assert edges.to_numpy().tolist() == [["=A1", "007"], ["total", "NA"]]
    assert side_files.read_tiers(save_file("name\ttier\nb\t10\na\t9\nc\t10\n")) == [
        ["a"],
        ["b", "c"],
    ]
    prior = side_files.read_edge_prior(save_file("source;target;probability\n1.10;b;0,25\n"))
    assert prior.to_numpy().tolist() == [["1.10", "b", 0.25]]


def test_networks(save_file):
    long = side_files.read_network(save_file("source,target,mor,pmid\nCRP,aceA,-1,x\n"))
    assert long.to_dict("records") == [{"source": "CRP", "target": "aceA", "mor": -1, "pmid": "x"}]
    for corner in ("gene,", ",", ""):
        matrix = side_files.read_network(save_file(corner + "CRP,Lrp\n7157,1,\n672,0,-1\n"))
        assert matrix.rename(index=str).to_dict("index") == {
            "7157": {"CRP": 1, "Lrp": 0},
            "672": {"CRP": 0, "Lrp": -1},
        }


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        ("read_edges", "from,to\na,b\n", "'source' and 'target', but its columns are 'from'"),
        ("read_edges", "source,target\na,b\nc,\n", "no target in data row 2"),
        ("read_tiers", "name,tier\na,1\nb,late\n", "data row 2, not 'late'"),
        ("read_network", "gene,CRP\naceA,1\naceB,yes\n", "'CRP' has 'yes' in row 'aceB'"),
    ],
)
def test_errors_in_side_files(save_file, reader, text, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        getattr(side_files, reader)(save_file(text))


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_points_among_counts_need_the_decimal_mark(save_file, delimiter):
    path = save_file("a;b\n987;1.234\n1.050;850\n12.400;2.001\n".replace(";", delimiter))
    with pytest.raises(ValueError, match=r"'a', '1.050' may have decimals or thousands"):
        read_table(path)
    assert read_table(path, decimal=",").a.tolist() == [987, 1050, 12400]
    assert read_table(path, decimal=".").a.tolist() == [987, 1.05, 12.4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n987,3\n1.050,4\n", [987, 1.05]),
        ("a\tb\n9.870\t3\n1.050\t4\n", [9.87, 1.05]),
        ("a;b\n987;0.5\n1.050;4\n", [987, 1.05]),
        ("a;b\n987;0,5\n1.050;4\n", [987, 1050]),
        ("a;b\n987;1.000.000\n1.050;4\n", [987, 1050]),
    ],
)
def test_decimal_mark_is_inferred_from_the_file(save_file, text, expected):
    assert read_table(save_file(text)).a.tolist() == expected


def test_column_with_another_decimal_mark_is_not_reinterpreted(save_file):
    path = save_file("mass;answers\n1.25;1,2\n2.5;3\n0.75;2,4\n")
    with pytest.raises(
        ValueError, match=r"'mass' has a decimal point.*'answers' has a decimal com"
    ):
        read_table(path)
    assert read_table(path, ignore="answers").mass.tolist() == [1.25, 2.5, 0.75]
    assert read_table(path, decimal=",").mass.tolist() == ["1.25", "2.5", "0.75"]


def test_several_header_rows_are_skipped(save_file):
    text = HEADER + "Site,Dose given,Cell count,Body mass\n,µg,n,g\n" + BODY
    with pytest.warns(DataWarning, match="holds units") as records:
        pd.testing.assert_frame_equal(read_table(save_file(text)), EXPECTED)
    assert len(records) == 2


def test_qualtrics_header_above_text_answers(save_file):
    metadata = '"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"'
    with pytest.warns(DataWarning, match="holds units or descriptions"):
        table = read_table(save_file(f"Q1,Q2\nSmoker?,Drinker?\n{metadata}\nyes,no\nno,no\n"))
    assert table.to_dict("list") == {"Q1": ["yes", "no"], "Q2": ["no", "no"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_byte_order_mark_with_an_explicit_encoding(save_file, encoding):
    path = save_file(("\N{BYTE ORDER MARK}" + CLEAN).encode(encoding))
    pd.testing.assert_frame_equal(read_table(path, encoding=encoding), EXPECTED)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_first_accent_after_the_first_block(save_file, monkeypatch, encoding):
    monkeypatch.setattr("slimbayes.io.records._BLOCK_BYTES", 1000)
    text = "site,x\n" + "Bern,1.5\n" * 500 + "Zürich,2.5\n"
    assert read_table(save_file(text.encode(encoding))).site.iloc[-1] == "Zürich"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n" + b"1,2\n" * 5000, "more than 100 rows"),
        (b"a,b,c,d,e,f,g,h\n" + b"1,2,3,4,5,6,7,8\n" * 5000, "more than 50 rows.*8 columns"),
        (b"a," * (5 << 20), "line longer than the limit"),
    ],
    ids=["rows", "cells", "line length"],
)
def test_limits_are_checked_before_parsing(save_file, monkeypatch, content, message):
    monkeypatch.setattr("slimbayes.data.limits.MAX_ROWS", 100)
    monkeypatch.setattr("slimbayes.data.limits.MAX_CELLS", 400)
    monkeypatch.delattr("slimbayes.io.records._parse_records")
    with pytest.raises(ValueError, match=message):
        read_table(save_file(gzip.compress(content), "t.csv.gz"))


def test_hidden_sheets_and_distant_cells(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        for name in ("old", "stray", "current"):
            (EXPECTED if name == "current" else EXPECTED[:3]).to_excel(
                book, sheet_name=name, index=False
            )
        book.sheets["old"].sheet_state = book.sheets["stray"].sheet_state = "hidden"
        book.sheets["stray"]["Z1048576"] = "x"
        book.sheets["current"]["Z1048576"].number_format = "0.00"  # formatted, but empty
    pd.testing.assert_frame_equal(read_table(path), EXPECTED)
    assert len(read_table(path, sheet="old")) == 3
    with pytest.raises(ValueError, match=r"'stray'.*row 1048576 and column Z"):
        read_table(path, sheet="stray")


def test_side_files_keep_signs_directions_and_types(save_file):
    network = side_files.read_network(save_file("source;target;Sign;effect\nA;b;-0,5;repression\n"))
    assert network.iloc[0].to_dict() == {
        "source": "A",
        "target": "b",
        "Sign": -0.5,
        "effect": "repression",
    }
    edges = side_files.read_edges(save_file("source,target,direction_known\nx;'=1,b,FALSE\n"))
    with pytest.raises(ValueError, match=r"'x;=1' -> 'b' in data row 1"):
        parse_edge_list(edges, "required")
    types = side_files.read_column_types(save_file("Name,Type\n007,Ordinal\nsex,binary\n"))
    assert types == {"007": "ordinal", "sex": "binary"}
    with pytest.raises(ValueError, match=r"table.csv: The type of 'a' must be one of.*'nominal'"):
        side_files.read_column_types(save_file("name,type\na,nominal\n"))
