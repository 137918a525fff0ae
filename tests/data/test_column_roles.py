import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from frugalconv import UsageError
from frugalconv.data import UNSPLIT, DataSchema, load_manifest, parse_data_settings
from frugalconv.data.column_roles import convert_format_3_columns
from frugalconv.data.sources.tables import read_unlabeled_samples
from frugalconv.training.setting_parser import parse_setting

pytestmark = pytest.mark.usefixtures("temporary_cwd")

GENERATOR = np.random.default_rng(0)
SIGNALS = GENERATOR.normal(size=(36, 10)).round(2).astype("f4")
LABELS = np.arange(36) // 12
FRAME = pd.DataFrame(SIGNALS).add_prefix("v").assign(label=LABELS)
SUBJECTS = np.arange(36) % 6
RANDOM_IDS = GENERATOR.choice(10**5, 36, replace=False)
PIXELS = pd.DataFrame(GENERATOR.integers(3, 250, (36, 10))).assign(label=LABELS)


def load_frame(frame, schema=None, header=True, **settings):
    frame.to_csv("data.csv", index=False, header=header)
    return load_manifest("data.csv", "classify", schema=schema or parse_data_settings(settings))


def predict_frame(frame, schema, header=True):
    frame.to_csv("new.csv", index=False, header=header)
    chunks = read_unlabeled_samples(Path("new.csv"), schema, (1, 10), ["0", "1", "2"])
    return np.concatenate([samples for _, samples in chunks])[:, 0]


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("ID", RANDOM_IDS, "identifier"),
        ("beatId", RANDOM_IDS, "identifier"),
        ("Beat", np.arange(36)[::-1] + 500, "identifier"),
        ("source", [f"{value}.wav" for value in RANDOM_IDS], "identifier"),
        ("Patient ID", SUBJECTS, "group"),
        ("speaker", [f"s{value}" for value in SUBJECTS], "group"),
        ("class_id", LABELS * 5, "ignored"),
        ("species", np.array([*"abc"])[LABELS], "ignored"),
        ("is_first", LABELS == 0, "ignored"),
        ("NO", SIGNALS[:, 0] + 1, "feature"),
        ("price", RANDOM_IDS, "feature"),
    ],
)
@pytest.mark.parametrize("index", [0, 11])
def test_column_gets_one_role_that_is_logged(caplog, name, values, role, index):
    frame = FRAME.copy()
    frame.insert(index, name, values)
    with caplog.at_level(logging.INFO, "frugalconv"):
        manifest = load_frame(frame)
    assert manifest.schema.columns.roles[index] == role
    assert manifest.splits[UNSPLIT].samples.shape == (36, 1, 10 + (role == "feature"))
    assert (f"{role}: column {index + 1} ('{name}')" in caplog.text) == (role != "feature")
    assert len(set(manifest.groups.get(UNSPLIT, []))) == (6 if role == "group" else 0)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("id", SUBJECTS, "repeated identifiers"),
        ("Id", SIGNALS[:, 0], "has fractions"),
        ("serial", np.sort(RANDOM_IDS), "increases"),
        ("No", RANDOM_IDS, "integers among fractions"),
        ("code", LABELS * 7, "restates the label"),
        ("is_first", (LABELS == 0) * 1, "restates the label"),
        ("class", SUBJECTS, "named as a label"),
        ("timestamp", np.arange(36) / 50, "set window"),
    ],
)
def test_ambiguous_column_requires_a_setting(name, values, message):
    frame = FRAME.assign(**{name: values})
    with pytest.raises(UsageError, match=rf"column 12 \('{name}'\) .*{message}.*ignore_columns=12"):
        load_frame(frame)
    assert load_frame(frame, ignore_columns=name.upper()).splits[UNSPLIT].samples.shape[2] == 10
    assert load_frame(frame, feature_columns=[12]).splits[UNSPLIT].samples.shape[2] == 11


def test_two_possible_labels_without_a_header_require_settings():
    frame = FRAME.assign(subject=SUBJECTS)[["subject", *FRAME]]
    with pytest.raises(UsageError, match="column 1 or column 12 may be the label: set label_column"):
        load_frame(frame, header=False)
    with pytest.raises(UsageError, match=r"column 1 has integers.*group_column"):
        load_frame(frame, header=False, label_column=-1)
    manifest = load_frame(frame, header=False, label_column=12, group_column=1)
    assert manifest.groups[UNSPLIT].tolist() == list(map(str, SUBJECTS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_column": "lable"}, "Did you mean 'label'"),
        ({"group_column": 0}, "has columns 1 to 11"),
        ({"label_column": "label", "ignore_columns": 11}, "also set as label"),
        ({"hop": 4}, "requires window"),
        ({"channel_axis": 1}, "is for arrays"),
    ],
)
def test_invalid_setting(settings, message):
    with pytest.raises(UsageError, match=message):
        load_frame(FRAME, **settings)


def test_command_line_settings_keep_names_and_numbers():
    texts = ["label_column=Heart Rate", "group_column=-2", "ignore_columns=3, nan,'400'", "decimal=,"]
    expected = DataSchema(
        label_column="Heart Rate", group_column=-2, ignore_columns=(3, "nan", "400"), decimal=","
    )
    assert parse_data_settings(dict(map(parse_setting, texts))) == expected


def test_later_files_are_matched_by_name():
    schema = load_frame(FRAME.assign(id=RANDOM_IDS, subject=SUBJECTS)).schema
    schema = DataSchema(**schema.model_dump())
    later = FRAME.assign(note="a").iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_array_equal(load_frame(later, schema).splits[UNSPLIT].samples[:, 0], SIGNALS)
    np.testing.assert_array_equal(predict_frame(later.drop(columns="LABEL"), schema), SIGNALS)
    np.testing.assert_array_equal(predict_frame(FRAME.iloc[:, :10], schema, header=False), SIGNALS)
    with pytest.raises(UsageError, match="no columns named 'v3'"):
        predict_frame(FRAME.rename(columns={"v3": "other"}), schema)
    with pytest.raises(UsageError, match="must have one label column"):
        load_frame(FRAME.drop(columns="label"), schema)


def test_prediction_without_a_header_never_shifts_columns():
    schema, features = load_frame(PIXELS, header=False).schema, PIXELS.drop(columns="label")
    for frame in (PIXELS, features, features.reset_index(), PIXELS.reset_index()):
        np.testing.assert_array_equal(predict_frame(frame, schema, header=False), features)
    with pytest.raises(UsageError, match="has 11 columns, but the run takes 10"):
        predict_frame(features.set_axis(RANDOM_IDS).reset_index(), schema, header=False)


@pytest.mark.parametrize("header", [True, False])
def test_format_3_run_keeps_its_reading(header):
    """It skipped leading identifiers, and read every other column as a feature."""
    frame = FRAME.assign(id=SUBJECTS)[[*FRAME.columns[:10], "id", "label"]]
    columns = convert_format_3_columns(list(frame) if header else [], -1, 11)
    manifest = load_frame(
        frame.set_axis(RANDOM_IDS).reset_index(), DataSchema(version=1, columns=columns), header
    )
    np.testing.assert_array_equal(manifest.splits[UNSPLIT].samples[:, 0], np.c_[SIGNALS, SUBJECTS])
    assert not manifest.groups


def test_label_without_a_known_name_is_the_only_column_of_classes():
    frame = FRAME.drop(columns="label").assign(rhythm=np.array([*"abc"])[LABELS], remark="checked")
    assert load_frame(frame).schema.columns.roles[10:] == ["label", "ignored"]
    with pytest.raises(UsageError, match=r"\('rhythm'\) or column 12 \('ward'\) may be the label"):
        load_frame(frame.drop(columns="remark").assign(ward=SUBJECTS))
