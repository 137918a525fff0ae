import itertools

import numpy as np
import pytest
import torch

from frugalconv.data import (
    Augmentation,
    Preprocessing,
)


def augment_batch(augmentation, samples, targets, full_scale=1):
    samples, targets = augmentation.transform_images(samples, targets, full_scale)
    batch = augmentation.transform_batch(torch.from_numpy(samples).float(), torch.from_numpy(targets))
    return tuple(tensor.numpy() for tensor in batch)


@pytest.mark.parametrize("crop_padding", [0, 2])
@pytest.mark.parametrize(("flip", "quarter_turns"), list(itertools.product([False, True], repeat=2)))
def test_transform_batch_matches_per_sample_reference(crop_padding, flip, quarter_turns):
    """The order of the random draws is also checked, since seeded runs depend on it."""
    samples, masks = torch.rand(24, 3, 5, 5), torch.randint(9, (24, 1, 5, 5))
    torch.manual_seed(1)
    actual = Augmentation(crop_padding, flip, quarter_turns).transform_batch(samples, masks)
    torch.manual_seed(1)
    corners = torch.randint(2 * crop_padding + 1, (2, 24)) if crop_padding else torch.zeros(2, 24, dtype=int)
    flips, half_turns, turns = (
        torch.rand(24) < 0.5 if enabled else [False] * 24 for enabled in (flip, *[quarter_turns] * 2)
    )
    for batch, fill_value, augmented in zip((samples, masks), (0, 255), actual, strict=True):
        for index, (top, left) in enumerate(corners.T.tolist()):
            padded = np.pad(batch[index], [(0, 0), *[(crop_padding,) * 2] * 2], constant_values=fill_value)
            expected = padded[:, top : top + 5, left : left + 5]
            expected = expected[..., ::-1] if flips[index] else expected
            expected = np.rot90(expected, 2 * int(half_turns[index]) + int(turns[index]), (1, 2))
            np.testing.assert_array_equal(augmented[index], expected)


@pytest.mark.parametrize("size", [(5,), (3, 4), (2, 3, 3)])
def test_crop_and_flip_produce_exactly_all_variants(size):
    sample = np.arange(1, 2 * np.prod(size) + 1, dtype=np.float32).reshape(2, *size)
    padded = np.pad(sample, [(0, 0)] + [(1, 1)] * len(size))
    crops = [
        padded[:, *(slice(start, start + length) for start, length in zip(corner, size, strict=True))]
        for corner in itertools.product(range(3), repeat=len(size))
    ]
    batch = np.stack([sample] * 1000)
    augmented, _ = augment_batch(Augmentation(1, flip=True), batch, np.zeros(1000))
    assert augmented.shape == batch.shape
    assert {output.tobytes() for output in augmented} == {
        crop[..., ::step].tobytes() for crop in crops for step in (1, -1)
    }


def test_augmentation_and_preprocessing_do_not_modify_input():
    batch = torch.rand(8, 1, 4, 4)
    original = batch.clone()
    augment_batch(Augmentation(flip=True), batch.numpy(), np.zeros(8))
    Preprocessing(2, [1], [3])(batch.numpy(), torch.device("cpu"))
    assert torch.equal(batch, original)


def test_flip_and_quarter_turns_produce_all_eight_symmetries():
    batch = np.stack([np.arange(4).reshape(1, 2, 2)] * 200)
    samples, targets = augment_batch(Augmentation(flip=True, quarter_turns=True), batch, batch + 10)
    assert len({sample.tobytes() for sample in samples}) == 8
    np.testing.assert_array_equal(targets, samples + 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"crop_padding": 3, "flip": True},
        {"zoom": (0.6, 1.4), "shift": 0.2},
        {"crop_area": (0.3, 0.8)},
        {"perspective": 0.4, "flip": True},
    ],
)
def test_masks_get_same_geometric_transform_as_images(settings):
    masks = np.ones((16, 1, 40, 48), np.uint8)
    masks[:, :, 5:25, 4:20] = 2
    images, augmented_masks = augment_batch(Augmentation(**settings), masks * 100, masks, 255)
    assert (augmented_masks != masks).mean() > 0.05
    # Padding is 0 in the image and 255 in the mask. Only the image is interpolated at edges.
    assert (np.round(images / 100) == np.where(augmented_masks == 255, 0, augmented_masks)).mean() > 0.97
    assert set(np.unique(augmented_masks)) <= {1, 2, 255}


@pytest.mark.parametrize("channels", [1, 3])
def test_color_transforms_stay_in_range_and_are_seeded(channels):
    batch = np.random.default_rng(0).integers(0, 65535, (40, channels, 9, 9), np.uint16)

    def augment_with_seed():
        torch.manual_seed(1)
        return augment_batch(Augmentation(auto_augment=True, photometric=True), batch, np.zeros(40), 65535)[0]

    first = augment_with_seed()
    np.testing.assert_array_equal(first, augment_with_seed())
    assert 0 <= first.min() < 50_000 < first.max() <= 65536
    assert np.abs(first - batch).mean() > 1000
