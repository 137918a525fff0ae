import pytest

from frugalconv.data import DataSchema, build_dataset_splits, load_manifest


@pytest.fixture
def load_splits():
    """Returns a function from a classification source to its `DatasetSplits`."""
    return lambda source: build_dataset_splits(str(source), "classify", load_manifest(source, "classify"))


@pytest.fixture
def write_files(tmp_path):
    """Writes files under `tmp_path`, each with its own name as content, for tests that decode nothing."""

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)
        return tmp_path

    return write


@pytest.fixture
def list_samples(tmp_path):
    """Returns a function from a source to its targets by relative sample path, by split."""

    def list_source(source=tmp_path, task="classify", **settings):
        manifest = load_manifest(source, task, schema=DataSchema(**settings))
        return {
            name: dict(
                zip(
                    *([cell.removeprefix(f"{tmp_path}/") for cell in column] for column in split), strict=True
                )
            )
            for name, split in manifest.splits.items()
        }

    return list_source
