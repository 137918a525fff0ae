from pathlib import Path

from frugalconv.data.formats import images, tables
from frugalconv.inference.input_files import find_input_files


def test_skipped_inputs_are_named(tmp_path, caplog):
    for name in ("a.png", "a_thumb.png", "b.heic"):
        (tmp_path / name).touch()
    assert list(find_input_files(tmp_path, images.SUFFIXES).values()) == [Path("a.png")]
    assert "a_thumb.png" in caplog.text
    assert "b.heic" in caplog.text


def test_directory_contributes_text_tables(tmp_path):
    (tmp_path / "rows.txt").write_text("0.5 1.5 2.5\n")
    (tmp_path / "notes.txt").write_text("Recorded at 50 Hz on the wrist\n")
    assert list(find_input_files(tmp_path, tables.SUFFIXES)) == [tmp_path / "rows.txt"]


def test_manifest_contributes_the_files_that_it_lists(tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        (tmp_path / name).touch()
    (tmp_path / "test.csv").write_text("image_id\nc\na\n")
    assert list(find_input_files(tmp_path / "test.csv", images.SUFFIXES)) == [
        tmp_path / "c.png",
        tmp_path / "a.png",
    ]
