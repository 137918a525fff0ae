import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from frugalconv import UsageError
from frugalconv.data import DataSchema, infer_input_spec
from frugalconv.data.formats import image_files, images
from frugalconv.data.transforms import degradation
from tests.data.image_encoders import encode_png, encode_png_chunk, encode_tiff

RAMP = np.add.outer(np.arange(0, 160, 8), np.arange(0, 90, 3)).astype(np.uint8)  # Height 20, width 30.


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("gray.png", RAMP, {}),
        ("color.BMP", Image.fromarray(RAMP).convert("RGB"), {}),
        ("opaque.png", Image.fromarray(RAMP).convert("RGBA"), {}),
        ("alpha.png", np.dstack([0 * RAMP, 255 - RAMP]), {}),
        ("palette.gif", Image.fromarray(RAMP).convert("P"), {}),
        ("16bit.png", RAMP.astype(np.uint16) * 257, {}),
        ("float.tif", RAMP.astype(np.float32) / 255, {}),
        ("cmyk.jpg", Image.fromarray(RAMP).convert("CMYK"), {"quality": 100}),
        ("rotated.JPG", np.rot90(RAMP), {"exif": make_exif(6), "quality": 100}),
        ("写真.tiff", np.rot90(RAMP, -1), {"exif": make_exif(8)}),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_read_image_gives_same_pixels_for_all_modes_and_formats(
    tmp_path, save_image, name, image, options, channels
):
    path = save_image(tmp_path / name, image, **options)
    assert images.read_header(path)[:2] == RAMP.shape
    np.testing.assert_allclose(
        images.read_image(path, channels), np.stack([RAMP] * channels).astype(int), atol=2
    )


def test_mixed_bit_depths_share_one_scale_and_the_median_size(tmp_path, save_image, read_data):
    files = {
        "a/1.png": (RAMP / 255 * 4095).round().astype(np.uint16),
        "a/2.png": RAMP,
        "a/3.tif": RAMP.astype(np.float32) / 255,
        "b/1.png": RAMP.repeat(2, 0),
    }
    for name, image in files.items():
        save_image(tmp_path / name, image)
    _, input_spec, arrays = read_data(tmp_path)
    assert (input_spec.in_shape, input_spec.full_scale) == ((1, 20, 30), 4095)
    np.testing.assert_allclose(arrays["train"][0][:3, 0] / 4095, [RAMP / 255] * 3, atol=1e-3)


def test_tiff_stack_is_rejected_and_thumbnail_page_is_ignored(make_class_directories, save_image, read_data):
    directory, page = make_class_directories(splits=["train"]), Image.new("L", (16, 16), 200)
    path = save_image(
        directory / "train/ant/z.tif", page, save_all=True, append_images=[Image.new("L", (4, 4))]
    )
    assert (read_data(directory)[2]["train"][0][10] == 200).all()
    save_image(path, page, save_all=True, append_images=[page])
    with pytest.raises(UsageError, match=r"z\.tif is a multi-page TIFF"):
        read_data(directory)


@pytest.fixture
def read_training_pair(tmp_path, read_data):
    """Write `content` as the only image of each of two classes, and return the spec and its pixels."""

    def read(content, suffix):
        for label in "ab":
            (tmp_path / label).mkdir()
            (tmp_path / label / f"0{suffix}").write_bytes(content)
        _, input_spec, arrays = read_data(tmp_path)
        return input_spec, arrays["train"][0][0]

    return read


@pytest.mark.parametrize(
    ("dtype", "min_value", "max_value", "full_scale"),
    [
        ("u2", 0, 200, 255),
        ("u2", 0, 1023, 1023),
        ("u2", 0, 3000, 4095),
        (">u2", 0, 16000, 16383),
        ("u2", 0, 65535, 65535),
        ("i1", -100, 100, 255),
        ("i2", -1024, 3000, 4095),
        ("i4", 0, 10**6, 2**20 - 1),
        ("u4", 0, 4 * 10**9, 2**32 - 1),
        ("f4", -0.1, 1.05, 1),
        ("f4", 0, 250, 255),
        ("f4", 0, 0.003, 2**-8),
    ],
)
def test_full_scale_fits_the_stored_values(read_training_pair, dtype, min_value, max_value, full_scale):
    values = np.linspace(min_value, max_value, 24).reshape(4, 6).astype(dtype)
    input_spec, pixels = read_training_pair(encode_tiff(values), ".tif")
    assert input_spec.full_scale == full_scale
    np.testing.assert_allclose(pixels[0], values, 1e-6)


def test_scale_comes_from_training_files_and_brighter_files_are_kept(tmp_path, save_image, read_data):
    for name, gain in {"train/a": 4, "train/b": 4, "test/a": 250, "test/b": 1}.items():
        save_image(tmp_path / name / "0.png", RAMP.astype(np.uint16) * gain)
    _, input_spec, arrays = read_data(tmp_path)
    assert input_spec.full_scale == 1023
    np.testing.assert_array_equal(arrays["test"][0][:, 0], [RAMP.astype(int) * 250, RAMP])


COLORS = np.random.default_rng(0).integers(0, 4096, (4, 6, 3)).astype(np.uint16)
OPAQUE_COLORS = np.dstack([COLORS, np.full((4, 6), 65535, np.uint16)])


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (encode_png(COLORS), ".png"),
        (encode_png(OPAQUE_COLORS), ".png"),
        (encode_tiff(COLORS), ".tif"),
        (encode_tiff(COLORS.astype(">u2")), ".tif"),
        (encode_tiff(COLORS, is_compressed=True), ".tif"),
        (encode_tiff(COLORS.astype(">u2"), is_compressed=True), ".tif"),
        (encode_tiff(COLORS, is_planar=True), ".tif"),
        (encode_tiff(OPAQUE_COLORS, tags={338: 1}), ".tif"),
        (encode_tiff(np.rot90(COLORS), tags={274: 6}), ".tif"),
        (encode_tiff(np.dstack([65535 - COLORS, 0 * COLORS[..., 0]]), tags={262: 5}), ".tif"),
        (b"P6 6 4 65535 " + COLORS.astype(">u2").tobytes(), ".ppm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_16_bit_color_is_exact(read_training_pair, content, suffix):
    input_spec, pixels = read_training_pair(content, suffix)
    assert input_spec.full_scale == 4095
    np.testing.assert_allclose(pixels, COLORS.transpose(2, 0, 1), atol=0.01)


def test_16_bit_gray_with_alpha_is_composited_over_white(read_training_pair):
    values = np.array([[[1000, 65535], [1000, 0], [23, 65535]]], np.uint16)
    assert read_training_pair(encode_png(values), ".png")[1].tolist() == [[[1000, 1023, 23]]]


@pytest.mark.parametrize(("dtype", "white_level"), [("u1", 255), ("u2", 4095), (">u2", 65535), ("f4", 1)])
def test_white_is_zero_tiff_is_inverted(read_training_pair, dtype, white_level):
    values = np.linspace(0, white_level, 24).reshape(4, 6).astype(dtype)
    _, pixels = read_training_pair(encode_tiff(values, tags={262: 0}), ".tif")
    np.testing.assert_allclose(pixels[0], white_level - values, atol=1e-6)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".bmp", ".tif"])
@pytest.mark.parametrize(("color", "is_color"), [([90, 90, 90], False), ([90, 90, 91], True)])
def test_palette_decides_whether_an_image_is_color(tmp_path, save_image, suffix, color, is_color):
    image = Image.fromarray(RAMP % 2)
    image.putpalette([200, 200, 200, *color])
    assert images.read_header(save_image(tmp_path / f"a{suffix}", image)).is_color == is_color


@pytest.mark.parametrize(
    ("content", "white_levels", "message"),
    [
        (encode_png(COLORS), {}, "integer values from .* span 0 to 65535"),
        (encode_tiff(RAMP.astype("f4")), {}, "float values from 0 to 239"),
        (encode_tiff(RAMP.astype("f4")), {"float": 1}, "float values from 0 to 239"),
        (encode_tiff(np.full((2, 2), np.nan, "f4")), {"float": 1}, "replace NaN"),
        (encode_tiff(COLORS.astype("f4")), {}, "cannot be read"),
        (encode_tiff(COLORS, is_planar=True, is_compressed=True), {}, "separate color planes"),
        (encode_png(np.dstack([0 * RAMP + 255, RAMP])), {}, "blank when composited"),
        (encode_png(RAMP)[:60], {}, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_image_is_named(tmp_path, content, white_levels, message):
    (path := tmp_path / "scan").write_bytes(content)
    with pytest.raises(UsageError, match=f"scan .*{message}"):
        images.read_image(path, 3, white_levels=white_levels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_orientation_matches_pillow(tmp_path, save_image, suffix, orientation):
    path = save_image(tmp_path / f"a{suffix}", RAMP, exif=make_exif(orientation), lossless=True)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image).convert("L"))
    assert images.read_header(path)[:2] == expected.shape
    np.testing.assert_array_equal(images.read_image(path, 1)[0], expected)


@pytest.mark.parametrize(
    ("tag_type", "count", "value", "turns"),
    [(3, 1, b"\6", -1), (1, 1, b"\6", -1), (2, 2, b"6", -1), (4, 1, b"\6", -1), (3, 1, b"\x2a", 0)],
)
def test_exif_tags_of_any_type_are_read(tmp_path, save_image, tag_type, count, value, turns):
    tags = struct.pack("<HHI4s", 274, tag_type, count, value) + struct.pack("<HHI4s", 283, 2, 4, b"300")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    path, expected = save_image(tmp_path / "a.jpg", RAMP, exif=exif, quality=100), np.rot90(RAMP, turns)
    assert images.read_header(path)[:2] == expected.shape
    np.testing.assert_allclose(images.read_image(path, 1)[0], expected.astype(int), atol=2)


def test_png_header_is_read_without_decoding(tmp_path, monkeypatch):
    content, path = encode_png(RAMP), tmp_path / "a.png"
    trailing_exif = encode_png_chunk(b"eXIf", make_exif(6).tobytes()[6:])
    path.write_bytes(content[:-12] + trailing_exif + content[-12:])
    assert images.read_header(path)[:2] == images.read_image(path, 1).shape[1:] == (30, 20)
    path.write_bytes(content)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("the pixels were decoded"))
    assert images.read_header(path)[:2] == (20, 30)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_from_the_header(tmp_path, monkeypatch):
    def write_header(side):
        header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
        (path := tmp_path / "a.png").write_bytes(encode_png(RAMP)[:8] + header + encode_png(RAMP)[33:])
        return path

    assert images.read_header(write_header(13_000)).width == 13_000
    for side in (13_300, 100_000):
        with pytest.raises(UsageError, match=r"a\.png exceeds the limit of 175,000,000 pixels"):
            images.read_image(write_header(side), 1)
    monkeypatch.setattr(image_files, "MAX_FILE_BYTES", 50)
    with pytest.raises(UsageError, match=r"a\.png exceeds the limit of \d GiB"):
        images.read_header(write_header(30))


def test_files_beyond_the_memory_budget_are_decoded_one_at_a_time(tmp_path, save_image, monkeypatch):
    path, lock, apply_orientation = (
        save_image(tmp_path / "a.png", RAMP),
        threading.Lock(),
        images.apply_orientation,
    )

    def apply_exclusively(*arguments):
        assert lock.acquire(blocking=False)
        time.sleep(0.005)
        lock.release()
        return apply_orientation(*arguments)

    monkeypatch.setattr(images, "apply_orientation", apply_exclusively)
    monkeypatch.setattr(image_files, "MAX_DECODING_BYTES", RAMP.size)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(images.read_image, [path] * 8, [1] * 8)), [[RAMP]] * 8)


def test_super_resolution_scales_12_bit_images(tmp_path, save_image, read_data):
    pixels = RAMP.repeat(2, 0).repeat(2, 1)
    path = save_image(tmp_path / "a.png", (pixels / 255 * 4095).round().astype(np.uint16))
    white_levels = read_data(tmp_path, "upscale")[1].white_levels
    np.testing.assert_array_equal(degradation.read_pair(path, 2, white_levels)[1], pixels)


def test_old_runs_keep_their_scale_channels_and_polarity(tmp_path, save_image, read_data):
    save_image(tmp_path / "a/0.gif", RAMP)
    (tmp_path / "b").mkdir()
    (path := tmp_path / "b/0.tif").write_bytes(encode_tiff(RAMP.astype("u2"), tags={262: 0}))
    dataset = replace(read_data(tmp_path)[0], schema=DataSchema(version=1))
    input_spec = infer_input_spec(dataset, None, None, 31)
    assert (input_spec.in_shape[0], input_spec.full_scale, input_spec.white_levels) == (3, 65535, None)
    np.testing.assert_array_equal(input_spec.read_image(path), [RAMP] * 3)
