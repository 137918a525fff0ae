import numpy as np
import pytest

from frugalconv import UsageError


def test_invalid_source_is_rejected(load_splits, tmp_path):
    (tmp_path / "notes.npz").write_text("text")
    np.savez(tmp_path / "keras.npz", x_train=[1])
    for source, message in [
        ("minst", "Did you mean 'mnist'"),
        (tmp_path, "no IDX files"),
        (tmp_path / "notes.npz", "not a valid .npz"),
        (tmp_path / "keras.npz", r"no train_labels: its keys are \[x_train\]"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_splits(source)
