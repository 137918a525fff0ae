import pickle
import sys

import numpy as np
import pytest
import torch

from frugalconv.data import InputSpec, LazyArray, lazy_array, load_manifest


def test_files_over_the_size_limit_are_decoded_on_access(make_class_directories, read_data, monkeypatch):
    expected = read_data(root := make_class_directories())[2]
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(lazy_array, "MAX_ARRAY_BYTES", 0)
    monkeypatch.setattr(lazy_array, "concatenate_chunks", None)
    np.testing.assert_array_equal(read_data(root)[2]["train"][0], expected["train"][0])


def test_array_spilled_to_disk_equals_in_memory_array(load_splits, make_npz, monkeypatch):
    path = make_npz(size=(16, 16, 3))
    in_memory = load_splits(path)
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 5000)
    monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 2000)
    on_disk, indices = load_splits(path), np.array([59, 0, 7, 7])
    assert isinstance(on_disk.splits["train"].samples, LazyArray)
    assert on_disk.compute_fingerprint() == in_memory.compute_fingerprint()
    np.testing.assert_array_equal(
        on_disk.splits["train"].samples[indices], in_memory.splits["train"].samples[indices]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_spilled_array_is_read_correctly_by_concurrent_forked_workers(monkeypatch):
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 0)
    expected = np.arange(2000 * 1024, dtype=np.int32).reshape(2000, 1024)
    spilled = lazy_array.concatenate_chunks([expected])
    batches = [np.random.default_rng(seed).integers(2000, size=2000) for seed in range(16)]

    def is_batch_correct(indices):
        return np.array_equal(spilled[indices], expected[indices])

    loader = torch.utils.data.DataLoader(
        batches, None, collate_fn=is_batch_correct, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [True] * 16


def test_selected_rows_of_datasets_and_files_are_picklable(make_class_directories, monkeypatch):
    """Spawned DataLoader workers receive a split by pickling."""
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(lazy_array, "MAX_ARRAY_BYTES", 0)
    dataset = torch.utils.data.TensorDataset(torch.rand(6, 1, 4), torch.arange(6) % 2)
    paths = np.array(sorted(make_class_directories().glob("train/ant/*.png")))
    for samples in (
        load_manifest({"train": dataset}, "classify").splits["train"].samples,
        lazy_array.decode_files(paths, InputSpec((1, 16, 16), 255.0).read_image),
    ):
        restored = pickle.loads(pickle.dumps(lazy_array.select_samples(samples, np.array([5, 2]))))
        np.testing.assert_array_equal(restored[np.arange(2)], samples[np.array([5, 2])])
