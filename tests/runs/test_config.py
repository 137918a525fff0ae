"""`RunConfig` reads and writes the stored format unchanged."""

import json
from pathlib import Path

from frugalconv.runs.directory import CONFIG_FILE, RunDirectory

FORMAT_2 = RunDirectory(Path(__file__).with_name("format_2") / "finished")


def test_config_keeps_stored_keys_order_and_values():
    expected = FORMAT_2.read_json(CONFIG_FILE) | {"format_version": 4}
    actual = FORMAT_2.read_config().to_dict()
    # Format 3 added these three keys.
    del actual["recipe"]["sync_batch_norm"], actual["preprocessing"]["crop_fraction"]
    del actual["preprocessing"]["interpolation"]
    # Format 4 added these two keys, and replaced "columns" by "schema".
    assert [actual["preprocessing"].pop(key) for key in ("white_levels", "mask_palette")] == [None, None]
    assert (actual.pop("schema")["version"], expected.pop("columns")) == (1, None)
    assert json.dumps(actual) == json.dumps(expected)


def test_config_round_trips_integers_and_undecodable_file_names(tmp_path):
    entries = FORMAT_2.read_config().to_dict()
    entries["recipe"]["momentum"], entries["classes"][0], entries["data"]["source"] = 0, "\udce9", "/\udce9"
    directory = RunDirectory(tmp_path)
    directory.write_json(CONFIG_FILE, entries)
    assert json.dumps(directory.read_config().to_dict()) == json.dumps(entries)
