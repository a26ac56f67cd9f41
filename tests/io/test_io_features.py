"""The features that `torchhk embed` selects from a table, and the columns that it rejects."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from torchhk import DiffusionMap
from torchhk.cli import main
from torchhk.io.features import read_features, reject_dominant_feature, reject_identifiers

ROW_COUNT = 300
ROW_INDICES = np.arange(ROW_COUNT)
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(GENERATOR.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
PATH = Path("table.csv")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_and_check(frame, **options):
    """Write `frame` to `PATH`, and return its features after both checks."""
    frame.to_csv(PATH, index=False)
    features = read_features(PATH, **options)
    reject_identifiers(features)
    reject_dominant_feature(features)
    return features


@pytest.mark.parametrize("label", ["NA", "7", "nan", "", "True", "late\nstem", 'a "b", c'])
@pytest.mark.parametrize("row_index", [0, 20, ROW_COUNT - 1])
def test_one_unusual_label_leaves_a_text_column_as_labels(label, row_index):
    labels = ["stem", "mature"] * (ROW_COUNT // 2)
    labels[row_index] = label
    features = read_and_check(FRAME.assign(kind=labels))
    np.testing.assert_array_equal(features.matrix, FRAME)
    assert features.labels == [text.replace("\n", " ") for text in labels]


@pytest.mark.parametrize("spell", [str, str.upper, str.lower])
@pytest.mark.parametrize("delimiter", [",", " , "])
def test_booleans_are_zero_and_one(spell, delimiter):
    PATH.write_text(spell((FRAME > 0).to_csv(index=False)).replace(",", delimiter))
    np.testing.assert_array_equal(read_features(PATH).matrix, FRAME > 0)


@pytest.mark.parametrize("cells", ["", "NA", "nan", "31.01.2024", "2024-01-31"])
def test_columns_of_dates_or_missing_values_are_excluded(cells):
    assert read_and_check(FRAME.assign(extra=cells)).excluded_names == ["extra"]


def test_a_row_of_units_does_not_replace_the_names():
    rows = FRAME.assign(target=ROW_INDICES // 100).to_csv(index=False, header=False)
    PATH.write_text("a,b,c,target\nm,m,kg,-\n" + rows)
    assert read_features(PATH).excluded_names == ["target"]


def test_row_names_of_r_are_excluded():
    rows = [" ".join([f'"{7 * index % 311}"', *map(str, row)]) for index, row in enumerate(FRAME.to_numpy())]
    PATH.write_text("\n".join(['"a" "b" "c"', *rows]))
    np.testing.assert_array_equal(read_features(PATH).matrix, FRAME)


def test_a_wide_table_may_have_quoted_row_names_and_genes_named_like_numbers():
    counts = GENERATOR.random((3, 8000))
    names = ["nan", "inf", "Na", *(f"g{index}" for index in range(3, 8000))]
    rows = [",".join([f'"cell {index}"', *map(str, row)]) for index, row in enumerate(counts)]
    PATH.write_text("\n".join([",".join(['""', *names]), *rows]))
    np.testing.assert_array_equal(read_features(PATH).matrix, counts)


@pytest.mark.parametrize(
    "names",
    [
        ["sample", *np.geomspace(400, 700, 8).round(1)],
        ["country", 1990, 1995, 2000, 2005],
        ["", 3, 1],
        ["k", "a", 7, 2],
    ],
)
def test_numeric_column_names_are_not_read_as_a_row(names):
    frame = pd.DataFrame(GENERATOR.random((30, len(names))), columns=names)
    frame[names[0]] = "text"
    with pytest.raises(ValueError, match=r"line 1 may be column .* start it with #"):
        read_and_check(frame)
    PATH.write_text("#" + PATH.read_text())
    np.testing.assert_array_equal(read_features(PATH).matrix, frame.iloc[:, 1:])


@pytest.mark.parametrize("cell", ["", "NA", "nan", "inf", "#DIV/0!", "ca. 5", "12%"])
@pytest.mark.parametrize("row_index", [0, 250])
def test_an_invalid_number_is_reported_with_its_line_and_column(cell, row_index):
    frame = FRAME.astype(object)
    frame.loc[row_index, "b"] = cell
    with pytest.raises(ValueError, match=rf"line {row_index + 2} .* column 'b': '{cell}'.* --exclude b$"):
        read_and_check(frame)


@pytest.mark.parametrize(
    ("name", "values", "evidence"),
    [
        ("step", 50 * (ROW_INDICES % 160), "equal steps"),
        ("replicate", ROW_INDICES % 3, "equal steps"),
        ("countdown", -ROW_INDICES * 1.0, "equal steps"),
        ("subject", GENERATOR.permutation(2000)[:ROW_COUNT], "never repeat"),
        ("patient_id", ROW_INDICES // 100, "named as one"),
        ("DonorID", GENERATOR.integers(0, 3, ROW_COUNT), "named as one"),
    ],
)
def test_identifiers_are_rejected_unless_excluded_or_kept(name, values, evidence):
    frame = FRAME.assign(**{name: values})
    with pytest.raises(ValueError, match=f"column '{name}' .*{evidence}.* --exclude {name}, or --keep {name}"):
        read_and_check(frame)
    np.testing.assert_array_equal(read_and_check(frame, excluded_columns=[name]).matrix, FRAME)
    np.testing.assert_array_equal(read_and_check(frame, retained_columns=[name]).matrix, frame)
    np.testing.assert_array_equal(read_and_check(frame, columns="all").matrix, frame)


ORDINARY_TABLES = {
    "iris": lambda: datasets.load_iris(as_frame=True).data,
    "iris in millimetres": lambda: (
        (10 * datasets.load_iris(as_frame=True).data).round().sort_values("sepal width (cm)")
    ),
    "pixels": lambda: datasets.load_digits(as_frame=True).data[:300].astype(int),
    "genes in few samples": lambda: pd.DataFrame(GENERATOR.poisson(2, (6, 3000))).add_prefix("ID"),
    "large counts": lambda: pd.DataFrame(GENERATOR.integers(0, 10**6, (50, 3)), columns=["lipid", "BID", "Idaho"]),
    "one outlier": lambda: FRAME.assign(c=FRAME.c.where(ROW_INDICES != 9, 1e6)),
    "one varying column": lambda: FRAME.assign(a=1.0, b=2.0),
}


@pytest.mark.parametrize("name", ORDINARY_TABLES)
def test_ordinary_tables_are_accepted(name):
    frame = ORDINARY_TABLES[name]()
    np.testing.assert_array_equal(read_and_check(frame).matrix, frame)


def test_each_option_that_the_command_suggests_resolves_a_dominant_column(capsys):
    frame = FRAME.assign(**{"mass (g)": GENERATOR.normal(4000, 800, ROW_COUNT)})
    frame.to_csv(PATH, index=False)
    command = ["embed", str(PATH), "-o", "out.npy", "--components", "2"]
    assert main(command) == 1
    assert not Path("out.npy").exists()
    (message,) = capsys.readouterr().err.splitlines()
    assert "column 'mass (g)' would dominate" in message
    standardised = (frame - frame.mean()) / frame.std(ddof=0)
    for option, expected in {
        "--standardise": standardised,
        "--exclude 'mass (g)'": FRAME,
        "--keep 'mass (g)'": frame,
    }.items():
        assert option in message
        assert main(command + shlex.split(option)) == 0
        np.testing.assert_allclose(np.load("out.npy"), DiffusionMap(2).fit_transform(expected.to_numpy()), atol=1e-5)


def test_columns_of_an_array_are_checked_but_pixels_of_images_are_not():
    array = np.column_stack([FRAME, ROW_INDICES])
    np.save("rows.npy", array)
    with pytest.raises(ValueError, match=r"column 3 .* --exclude 3"):
        reject_identifiers(read_features(Path("rows.npy")))
    np.save("images.npy", array.reshape(-1, 2, 2))
    assert not read_features(Path("images.npy")).is_inferred.any()
