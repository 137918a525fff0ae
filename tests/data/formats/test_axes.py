import logging

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from frugalconv import UsageError
from frugalconv.data import UNSPLIT, DataSchema, load_manifest
from frugalconv.data.formats.axes import match_input_axes, resolve_axes


def resolve_size(size, dtype="f4", **settings):
    return resolve_axes("samples", np.broadcast_to(np.zeros((), dtype), (5, *size)), DataSchema(**settings))


@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        ((187,), "f4", "NL"),
        ((200, 3), "f4", "NLC"),
        ((3, 200), "f4", "NCL"),
        ((1, 200), "f4", "NCL"),
        ((8, 8), "f4", "NHW"),
        ((48, 64), "f4", "NHW"),
        ((32, 128), "u1", "NHW"),
        ((32, 32, 3), "u1", "NHWC"),
        ((3, 32, 48), "f4", "NCHW"),
        ((28, 28, 28), "u1", "NDHW"),
        ((91, 109, 91), "f4", "NDHW"),
        ((16, 32, 32, 1), "f4", "NDHWC"),
    ],
)
def test_unambiguous_shape_needs_no_setting(size, dtype, expected):
    assert resolve_size(size, dtype) == expected


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize(
    "size",
    [
        (1000, 12),
        (9, 128),
        (26, 12),
        (64, 640),
        (32, 32, 2),
        (16, 16, 13),
        (32, 32, 31),
        (13, 20, 24),
        (4, 32, 9),
    ],
)
def test_ambiguous_shape_names_channel_axis(size, dtype):
    with pytest.raises(UsageError, match=f"channel_axis=-1 for .* of {size[-1]} channels.*channel_axis=none"):
        resolve_size(size, dtype)


@pytest.mark.parametrize(
    ("size", "channel_axis", "expected"),
    [
        ((90, 12), -1, "NLC"),
        ((90, 12), 2, "NLC"),
        ((90, 3), 1, "NCL"),
        ((90, 3), "none", "NHW"),
        ((8, 2, 9), 2, "NHCW"),
    ],
)
def test_channel_axis_decides(size, channel_axis, expected):
    assert DataSchema(axes=resolve_size(size, channel_axis=channel_axis)).axes == expected


@pytest.mark.parametrize(
    ("size", "channel_axis"),
    [((90, 12), 0), ((90, 12), 3), ((90, 12), -3), ((90,), 1), ((5, 5, 5, 5), "none")],
)
def test_channel_axis_that_does_not_fit_is_rejected(size, channel_axis):
    with pytest.raises(UsageError, match=r"shape \(5, "):
        resolve_size(size, channel_axis=channel_axis)


def test_stored_runs_keep_their_layout():
    assert resolve_size((500, 12), version=1) == "NHW"
    assert resolve_size((20, 20), axes="NCL") == "NCL"
    assert resolve_size((20, 90), axes="NHWC") == "NHW"
    assert resolve_size((20, 90), layout="images") == "NHW"


@pytest.mark.parametrize("is_dataset", [False, True])
def test_layout_is_applied_logged_and_stored(tmp_path, caplog, is_dataset):
    caplog.set_level(logging.INFO, "frugalconv")
    signals = torch.arange(4 * 60 * 6.0).view(4, 60, 6)
    np.savez(path := tmp_path / "d.npz", x=signals, y=[0, 1, 0, 1])
    data = TensorDataset(signals, torch.arange(4) % 2) if is_dataset else path
    with pytest.raises(UsageError, match="channel_axis"):
        load_manifest(data, "classify")
    manifest = load_manifest(data, "classify", schema=DataSchema(channel_axis=-1))
    np.testing.assert_array_equal(manifest.splits[UNSPLIT].samples[np.arange(4)], signals.mT)
    assert manifest.schema.axes == "NLC"
    assert "samples 4, length 60, channels 6" in caplog.text


@pytest.mark.parametrize(
    ("shape", "in_shape", "axes", "expected"),
    [
        ((6, 6, 6), (6, 6), "NLC", "NLC"),
        ((6, 128), (6, 128), "NCL", "CL"),
        ((2, 3, 3, 3), (3, 3, 3), "NCHW", "NCHW"),
        ((2, 9, 9, 3), (3, 9, 9), "NCHW", "NHWC"),
        ((9, 9, 1), (1, 9, 9), "NHW", "HWC"),
        ((9, 9), (1, 9, 9), None, "HW"),
        ((2, 6, 128), (6, 128), None, "NCL"),
        ((2, 6, 100), (6, 128), "NCL", "NCL"),
        ((30, 30, 1), (1, 9, 9), "NHW", "HWC"),
    ],
)
def test_input_is_matched_to_training_layout(shape, in_shape, axes, expected):
    assert match_input_axes("new.npy", shape, in_shape, axes, may_resize=True) == expected


@pytest.mark.parametrize(
    ("shape", "in_shape", "axes", "expected"),
    [((2, 128, 6), (6, 128), "NCL", "N, 6, 128"), ((30, 30, 3), (1, 9, 9), "NHW", "N, 9, 9")],
)
def test_input_in_another_layout_is_rejected(shape, in_shape, axes, expected):
    with pytest.raises(UsageError, match=rf"takes \({expected}\)"):
        match_input_axes("new.npy", shape, in_shape, axes, may_resize=True)
