import numpy as np
import pandas as pd
import pytest

from frugalconv import UsageError
from frugalconv.data import UNSPLIT, DataSchema, load_manifest
from frugalconv.data.formats import csv_reader, tables

SIGNALS = np.random.default_rng(0).normal(size=(30, 8)).round(3)
LABELS = np.arange(30) % 3
FRAME = pd.DataFrame(SIGNALS).assign(label=LABELS)
CSV_TEXT = FRAME.to_csv(index=False, header=False)


def edit_line(line_number, transform):
    lines = CSV_TEXT.splitlines()
    lines[line_number - 1] = transform(lines[line_number - 1])
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        FRAME.to_csv(),
        FRAME.to_csv(header=False),
        FRAME.set_axis(np.arange(30)[::-1] * 7).to_csv(header=False),
        FRAME.reset_index(names="Beat").to_csv(index_label="No"),
        FRAME.set_axis([*range(400, 416, 2), "species"], axis=1).to_csv(index=False),
        FRAME.to_csv(index=False),
        FRAME.set_axis(range(9), axis=1).to_csv(index=False),
        FRAME.add_prefix("T").to_csv(index=False, sep="\t"),
        FRAME[["label", *range(8)]].to_csv(index=False, header=False, sep=" "),
        FRAME[[0, 1, "label", *range(2, 8)]]
        .rename(columns={"label": "Class"})
        .add_suffix(" ")
        .to_csv(index=False),
        FRAME.astype(float).to_csv(index=False, header=False, float_format="%.18e"),
        FRAME.assign(label=LABELS + 1).to_csv(index=False, quoting=1),
        FRAME.assign(label=[*["NA", "one, two", "été"] * 9, " na", "One,\xa0Two ", "été"]).to_csv(
            index=False
        ),
        "\ufeffsep=;\r\n" + FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        "Heartbeats, 2024,,,,,,,\n,,,,,,,,\n" + FRAME.to_csv(index=False) + ",,,,,,,,\n\n",
        "\n" + CSV_TEXT.replace("\n", ",,\n\n"),
        CSV_TEXT.replace(",", ", ").replace("\n", "\n  \n"),
    ],
    ids=range(18),
)
def test_csv_dialects_give_same_signals_and_labels(tmp_path, read_data, monkeypatch, text):
    monkeypatch.setattr(tables, "CHUNK_CELLS", 100)
    (tmp_path / "data.CSV").write_bytes(text.encode())
    signals, labels = read_data(tmp_path / "data.CSV")[2]["train"]
    np.testing.assert_allclose(signals[:, 0], SIGNALS, rtol=1e-6)
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize("order", [1, -1])
def test_label_is_inferred_as_first_or_last_integer_column(tmp_path, read_data, order):
    pixels = np.c_[LABELS, (abs(SIGNALS) * 50).astype(int), 0 * LABELS]
    np.savetxt(tmp_path / "data.csv", pixels[:, ::order], "%d", ",")
    np.testing.assert_array_equal(read_data(tmp_path / "data.csv")[2]["train"][1], LABELS)


def test_y_coordinate_column_is_not_the_label(tmp_path, read_data):
    frame = pd.DataFrame((SIGNALS[:, :3] * 100).astype(int), columns=[*"xyz"]).assign(activity=LABELS % 2)
    frame.to_csv(tmp_path / "data.csv", index=False)
    np.testing.assert_array_equal(read_data(tmp_path / "data.csv")[2]["train"][1], LABELS % 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edit_line(1, lambda line: line.replace(",", ",x", 1)), "line 1, column 2: 'x"),
        (edit_line(17, lambda line: "," + line.partition(",")[2]), "line 17, column 1: the cell is empty"),
        (edit_line(12, lambda line: line + ",1,2,3"), "line 12: expected 9 cells, got more"),
        (edit_line(1, lambda line: line + ",1"), "line 1: expected 9 cells"),
        (CSV_TEXT * 10 + "1,2,3,4,5,6,7,8,0,1,2,3,4\n", "line 301"),
        (edit_line(30, lambda line: line.rpartition(",")[0]), "line 30: no label"),
        (edit_line(4, lambda line: line + ".5"), "line 4: the label 0.5"),
        (edit_line(9, lambda line: "inf," + line.partition(",")[2]), "line 9, column 1: 'inf'"),
        ("name,age\nAda,36\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (CSV_TEXT.encode("utf-16"), "CSV UTF-8"),
        (edit_line(6, lambda line: line[:-1] + "NA"), "line 6: NA denotes a missing label"),
        (pd.get_dummies(FRAME, columns=["label"], dtype=int).to_csv(), "one-hot labels"),
    ],
    ids=range(13),
)
def test_invalid_table_error_names_line_and_cause(tmp_path, read_data, content, message):
    (tmp_path / "data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UsageError, match=message):
        read_data(tmp_path / "data.csv")


def test_splits_come_from_filenames_or_test_data(tmp_path, read_data):
    (tmp_path / "beats_train.csv").write_text(CSV_TEXT)
    FRAME[LABELS == 2].to_csv(tmp_path / "beats_test.csv", index=False)
    for arguments in [(tmp_path,), (tmp_path / "beats_train.csv", "classify", tmp_path / "beats_test.csv")]:
        assert read_data(*arguments)[2]["test"][1].tolist() == [2] * 10
    with pytest.raises(UsageError, match="test_data equals data"):
        read_data(tmp_path / "beats_train.csv", "classify", tmp_path / "beats_train.csv")


def test_nested_test_data_is_excluded_from_training_and_reordered(tmp_path, read_data):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.iloc[:9, ::-1].to_csv(tmp_path / "holdout.csv", index=False)
    arrays = read_data(tmp_path, test_data=tmp_path / "holdout.csv")[2]
    assert len(arrays["train"][0]) == 30
    np.testing.assert_array_equal(arrays["test"][0], arrays["train"][0][:9])


def read_text(tmp_path, text, **settings):
    (tmp_path / "data.csv").write_text(text)
    return load_manifest(tmp_path / "data.csv", "classify", schema=DataSchema(**settings)).splits[UNSPLIT]


def test_units_row_and_repeated_header_are_not_samples(tmp_path):
    header, body = "a,b,c,label,d,e,f,g,h\n", FRAME[[0, 1, 2, "label", *range(3, 8)]]
    text = body.to_csv(index=False, header=False)
    samples, labels = read_text(tmp_path, header + "mV,mV,mV,,mV,mV,mV,mV,mV\n" + text + header + text)
    np.testing.assert_allclose(samples[:, 0], np.tile(SIGNALS, (2, 1)), rtol=1e-6)
    assert set(labels) == {"0", "1", "2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((edit_line(6, lambda line, cell=cell: line[:-1] + cell), "line 6: .* missing") for cell in "?-"),
        (edit_line(1, lambda line: line[:-1] + "#DIV/0!"), "line 1: #DIV/0! denotes a missing"),
        ("0.5,0.2,,,,,,,1\n" + CSV_TEXT, "line 1, column 3: the cell is empty"),
        ("0.5,0.2\n" + CSV_TEXT, "line 1, column 3: the cell is empty"),
        (edit_line(3, lambda line: line[:-1] + '"cat'), "line 3: check the quotes"),
    ],
    ids=range(6),
)
def test_damaged_row_is_neither_dropped_nor_a_class(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path, text)


def test_header_setting_decides_a_numeric_first_row(tmp_path):
    text = "400,410,420,435,450,470,490,520,2\n" + CSV_TEXT
    with pytest.raises(UsageError, match="header=true"):
        read_text(tmp_path, text)
    assert [len(read_text(tmp_path, text, header=header).samples) for header in (True, False)] == [30, 31]


@pytest.mark.parametrize(
    ("row", "decimal", "expected"),
    [
        ("1,250\t875", ".", [1250, 875]),
        ("1,250\t875", ",", [1.25, 875]),
        ("1.250;875", ",", [1250, 875]),
        ("1,250\t875", None, None),
        ("1.250;875", None, None),
        ("1,250\t0.5", None, None),
        ("1,250\t0,875", None, [1.25, 0.875]),
        ("1.250,5;-875", None, [1250.5, -875]),
        ("1\xa0250.5\t−875", None, [1250.5, -875]),
    ],
)
def test_decimal_and_thousands_separators(tmp_path, row, decimal, expected):
    separator = ";" if ";" in row else "\t"
    text = f"{row}{separator}cat\n{row}{separator}dog\n"
    if expected is None:
        with pytest.raises(UsageError, match="decimal="):
            read_text(tmp_path, text)
    else:
        assert read_text(tmp_path, text, decimal=decimal).samples[0, 0].tolist() == expected


def test_row_longer_than_the_csv_field_limit(tmp_path):
    text = "".join("0.1234567890123456789," * 7000 + f"{label}\n" for label in (0, 1))
    assert read_text(tmp_path, text).samples.shape == (2, 1, 7000)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_LINE_LENGTH", "MAX_COLUMNS"])
def test_table_over_a_limit_is_rejected(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(csv_reader, limit, 5)
    with pytest.raises(UsageError, match="limit"):
        read_text(tmp_path, CSV_TEXT)
