from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from torch import nn

import frugalconv as fc
from frugalconv import UsageError
from frugalconv.data import DataSchema, build_dataset_splits, infer_input_spec, load_manifest, read_split
from tests.data.image_encoders import encode_png, encode_tiff

BLANK = np.zeros((20, 30), np.uint8)


def test_labels_are_inferred_from_binary_color_and_palette_masks(make_segmentation_dataset, read_data):
    assert read_data(make_segmentation_dataset(values=(0, 255, 255, 0)), "segment")[0].labels == ["0", "255"]
    root = make_segmentation_dataset(values=[(0, 0, 0), (200, 0, 0), (0, 200, 0), (0, 0, 200)])
    dataset, _, arrays = read_data(root, "segment", ignore_label="#0000c8")
    assert dataset.labels == ["#000000", "#00c800", "#c80000"]
    for index, path in enumerate((root / "masks").iterdir()):  # Permute the palette of each mask.
        Image.open(path).quantize(4).remap_palette(np.roll(range(4), index).tolist()).save(path)
    np.testing.assert_array_equal(
        read_data(root, "segment", ignore_label="#0000c8")[2]["train"][1], arrays["train"][1]
    )


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("masks/3.png", np.zeros((32, 41), np.uint8), "masks/3.png is 41x32, but its image"),
        ("masks/3.png", np.resize(np.arange(255, dtype=np.uint8), (32, 40)), "blurred edges"),
        ("masks/extra.png", BLANK, "extra.png has no image"),
        ("images/extra.png", BLANK, "extra.png has no mask"),
        ("images/3.jpg", BLANK, "have the same name"),
    ],
)
def test_invalid_masks_are_rejected(make_segmentation_dataset, save_image, read_data, name, pixels, message):
    save_image((root := make_segmentation_dataset()) / name, pixels)
    with pytest.raises(UsageError, match=message):
        read_data(root, "segment")


def test_inconsistent_foreground_values_are_rejected(make_segmentation_dataset, read_data):
    make_segmentation_dataset(values=(0, 255, 255, 0))
    with pytest.raises(UsageError, match="has the foreground value 1"):
        read_data(make_segmentation_dataset(values=(0, 1, 1, 0), count=1), "segment")


def test_alpha_only_mask_is_rejected(make_segmentation_dataset, save_image, read_data):
    directory, mask = make_segmentation_dataset(), np.zeros((32, 40, 4), np.uint8)
    mask[:9, :, 3] = 255
    save_image(directory / "masks/3.png", mask)
    with pytest.raises(UsageError, match=r"3\.png has its mask in the alpha channel"):
        read_data(directory, "segment")


CLASSES = np.resize(np.arange(4, dtype=np.uint8), (4, 6))
BLACK, RED, GREEN, BLUE, WHITE = (0, 0, 0), (200, 0, 0), (0, 200, 0), (0, 0, 200), (255, 255, 255)


def encode_image(pixels, palette=None, image_format="PNG", orientation=1):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x112] = orientation
    if palette:
        image.putpalette(np.ravel(palette).tolist())
    image.save(buffer := BytesIO(), image_format, exif=exif)
    return buffer.getvalue()


def encode_gif(*levels):
    return encode_image(np.resize(np.array(levels, np.uint8), CLASSES.shape), image_format="GIF")


@pytest.fixture
def read_masks(tmp_path):
    """Write the file contents in `train` and `test` as masks, and return the labels and decoded splits."""

    def read(train, test=None, images=None, ignore_label=None, **schema):
        for split, contents in {"train": train, "test": test or train[:1]}.items():
            for index, content in enumerate(contents):
                image = images[index] if images else encode_png(CLASSES)
                for directory, file_content in {"images": image, "masks": content}.items():
                    (tmp_path / split / directory).mkdir(parents=True, exist_ok=True)
                    (tmp_path / split / directory / f"{index}.png").write_bytes(file_content)
        manifest = replace(load_manifest(tmp_path, "segment"), schema=DataSchema(**schema))
        dataset = build_dataset_splits(str(tmp_path), "segment", manifest, ignore_label)
        input_spec = infer_input_spec(dataset, CLASSES.shape, None, 31)
        splits = (
            read_split(dataset, name, input_spec, dataset.labels, 2, False) for name in ("train", "test")
        )
        return dataset.labels, *(split.targets[:, 0] for split in splits)

    return read


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (encode_png(CLASSES, bit_count=2), "0 1 2 3"),
        (encode_png(CLASSES * 5, bit_count=4), "0 5 10 15"),
        (encode_png(CLASSES % 2, bit_count=1), "0 255"),
        (encode_png(CLASSES.astype("u2") * 300), "0 300 600 900"),
        (encode_png(np.dstack([CLASSES.astype("u2")] * 3)), "0 1 2 3"),
        (
            encode_png(np.array([BLACK, BLUE, GREEN, RED], "u2")[CLASSES] * 257),
            "#000000 #0000c8 #00c800 #c80000",
        ),
        (encode_tiff(CLASSES, tags={262: 0}), "0 1 2 3"),
        (encode_tiff(CLASSES.astype("f4")), "0 1 2 3"),
        (b"P5 6 4 3 " + CLASSES.tobytes(), "0 1 2 3"),
        (encode_image(CLASSES, [BLACK, RED, RED, WHITE]), "0 1 2 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masks_keep_their_stored_values(read_masks, content, labels):
    actual_labels, train, _ = read_masks([content])
    assert actual_labels == labels.split()
    np.testing.assert_array_equal(train[0], CLASSES % len(actual_labels))


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ([encode_gif(0, 90, 255)], encode_gif(0, 255), [0, 2]),
        ([encode_gif(0, 90), encode_gif(0, 170)], encode_gif(90, 170), [1, 2]),
        ([encode_gif(0, 1, 2, 255)], encode_gif(2, 255), [2, 255]),
        ([encode_png(CLASSES * 60)], encode_gif(60, 180), [1, 3]),
        ([encode_png(CLASSES * 60), encode_gif(0, 120)], encode_gif(60, 180), [1, 3]),
        ([encode_gif(0, 255)], encode_png(CLASSES % 2 * 255), [0, 1]),
        ([encode_png(CLASSES % 2 * 255)], encode_png(CLASSES % 2, bit_count=1), [0, 1]),
        (
            [encode_png(CLASSES), encode_png(CLASSES, bit_count=2)],
            encode_png(CLASSES | 2, bit_count=2),
            [2, 3],
        ),
        ([encode_png(CLASSES)], encode_image(CLASSES % 2, [BLUE, RED]), [0, 1]),
        ([encode_image(CLASSES, [BLACK, RED, GREEN, BLUE])], encode_image(CLASSES % 2, [BLUE, RED]), [3, 1]),
        ([encode_image(CLASSES, [BLACK, RED, GREEN, BLUE])], encode_png(CLASSES | 2), [2, 3]),
        (
            [encode_image(CLASSES, [BLACK, RED, GREEN, BLUE])],
            encode_png(np.array([GREEN, RED], np.uint8)[CLASSES % 2]),
            [2, 1],
        ),
    ],
    ids=lambda value: "",
)
def test_test_masks_get_the_classes_of_the_training_masks(read_masks, train, test, expected):
    assert read_masks(train, [test])[2][0, 0, :2].tolist() == expected


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([encode_png(CLASSES % 2 * 255)], encode_png(CLASSES), "test/masks/0.png has the class 1"),
        ([encode_gif(0, 90)], encode_gif(0, 170), "test/masks/0.png has the class 170"),
        (
            [encode_png(CLASSES)],
            encode_png(CLASSES % 2, bit_count=1),
            "0, 1 by its stored values, but 0, 255",
        ),
        ([encode_png(CLASSES, bit_count=2), encode_png(CLASSES, bit_count=4)], None, "different gray levels"),
        (
            [encode_image(CLASSES % 2, [RED, RED]), encode_gif(0, 90)],
            None,
            "two palette indices as one color",
        ),
        ([encode_tiff(CLASSES.astype("f4") / 2)], None, "0.png has values that are not integers"),
        ([encode_png(np.dstack([CLASSES % 2, CLASSES // 2 * 255]))], None, "in the alpha channel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masks_without_one_reading_are_rejected(read_masks, train, test, message):
    with pytest.raises(UsageError, match=message):
        read_masks(train, test and [test])


def test_ignore_label_applies_to_palette_colors(read_masks):
    assert read_masks([encode_gif(0, 90, 255)], ignore_label="#ffffff")[0] == ["#000000", "#5a5a5a"]
    assert read_masks([encode_gif(0, 90, 255), encode_gif(0, 255)], ignore_label=255)[1][1, 0, 1] == 255


def test_masks_are_aligned_with_rotated_images(read_masks):
    upside_down = encode_image(np.rot90(CLASSES, 2), orientation=3)
    sideways = encode_image(np.rot90(CLASSES), orientation=6)
    displayed, stored = encode_png(CLASSES), encode_png(np.rot90(CLASSES, 2))
    with pytest.raises(UsageError, match=r"images/0\.png is rotated .* mask_orientation"):
        read_masks([displayed], images=[upside_down])
    for train, options in [
        ([upside_down], {}),
        ([displayed], {"mask_orientation": "displayed"}),
        ([stored], {"mask_orientation": "stored"}),
        ([displayed, displayed], {}),  # The size of the second mask decides for both.
        ([stored, encode_png(np.rot90(CLASSES))], {}),
    ]:
        targets = read_masks(train, images=[upside_down, sideways], **options)[1]
        np.testing.assert_array_equal(targets, [CLASSES] * len(train))


def test_old_runs_keep_their_labels(read_masks):
    labels, train, _ = read_masks([encode_png(CLASSES, bit_count=4)], version=1)
    assert labels == ["0", "17", "34", "51"]
    np.testing.assert_array_equal(train[0], CLASSES)


def test_class_only_in_held_out_masks_is_rejected(make_segmentation_dataset, save_image, read_data):
    dataset = read_data(root := make_segmentation_dataset(count=5), "segment")[0]
    held_out = {"test": {"share": 0.2, "seed": 0}}
    (path,) = dataset.hold_out_splits(held_out).splits["test"].targets
    save_image(root / path, np.full((32, 40), 7, np.uint8))
    with pytest.raises(UsageError, match="class 7 occurs only in masks that were held out"):
        infer_input_spec(read_data(root, "segment")[0].hold_out_splits(held_out), None, None, 31)


def test_run_stores_white_level_and_palette(tmp_path, save_image):
    for name, levels in {"first": (0, 90, 255), "second": (0, 255)}.items():
        for index in range(5):
            mask = np.resize(np.array(levels, np.uint8), CLASSES.shape)
            save_image(tmp_path / name / f"images/{index}.png", mask.astype(np.uint16) * 15 + index)
            save_image(tmp_path / name / f"masks/{index}.gif", mask)
    model = nn.Conv2d(1, 3, 1)  # It predicts the last class everywhere.
    nn.init.zeros_(model.weight)
    model.bias.data[2] = 100
    run = fc.train(
        model, tmp_path / "first", task="segment", max_steps=1, out=tmp_path / "run", progress=False
    )
    assert fc.evaluate(run.path, tmp_path / "second", model=model)["test"]["pixel_accuracy"] == 0.5
    (row,) = fc.predict(run.path, tmp_path / "second/images/0.png", out=tmp_path / "output", model=model)
    assert Image.open(row["output"]).convert("RGB").getpixel((0, 0)) == WHITE
