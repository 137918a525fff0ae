import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data.formats.arrays import infer_full_scale

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 1, 30))


@pytest.mark.parametrize(
    ("size", "in_shape"),
    [
        ((90,), (1, 90)),
        ((90, 3), (3, 90)),
        ((8, 9), (1, 8, 9)),
        ((8, 9, 4), (4, 8, 9)),
        ((6, 7, 8), (1, 6, 7, 8)),
    ],
)
def test_last_axis_of_1_3_or_4_becomes_channels(load_splits, make_npz, size, in_shape):
    assert load_splits(make_npz(size=size)).splits["train"].samples.shape[1:] == in_shape


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        np.int64,
        np.int16,
        np.asfortranarray,
        lambda images: images / 255,
        lambda images: (images.astype("u2") * 257).astype(">u2"),
    ],
)
def test_full_scale_normalizes_every_dtype_equally(load_splits, make_npz, make_striped_images, convert):
    images, _ = make_striped_images(60)
    dataset = load_splits(make_npz(splits=["train"], train_images=convert(images)))
    np.testing.assert_allclose(dataset.splits["train"].samples[:, 0] / dataset.full_scale, images / 255, 1e-6)


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (PIXELS, PIXELS + 20, 255),
        (PIXELS * 1.0, PIXELS + 0.5, 255),
        (PIXELS % 2, PIXELS % 3, 1),
        (PIXELS / 255, 0 * PIXELS, 1),
        (PIXELS / 255, np.r_[PIXELS / 255, 1e6 * PIXELS[:1]], 1),
    ],
)
def test_full_scale_depends_only_on_training_samples(train, test, expected):
    assert infer_full_scale("data", {"test": test, "train": train}) == expected


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (PIXELS, PIXELS / 255),
        (PIXELS / 255, PIXELS + 0.5),
        (PIXELS.astype("u1"), (PIXELS * 257).astype("u2")),
        (PIXELS.astype("u1"), (PIXELS - 128).astype("i1")),
    ],
)
def test_split_on_another_scale_is_rejected(train, test):
    with pytest.raises(UsageError, match=r"same full scale.* in train but .* in val"):
        infer_full_scale("data", {"train": train, "val": test})
