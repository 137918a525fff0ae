import shutil
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import frugalconv as fc

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, progress=False, device="cpu")
CONVERGING_SETTINGS = {"epochs": 15, "epoch_decay": 1, "batch_size": 8}


def test_predict_applies_stored_preprocessing_to_images(make_class_directories, save_image, tmp_path):
    root = make_class_directories()
    run = train("lenet_relu", root, standardize=True, **CONVERGING_SETTINGS)
    rows = fc.predict(run.path, root / "test")
    expected_labels = [row["input"].split("/")[-2] for row in rows]
    assert [row["label"] for row in rows] == expected_labels
    losses = [-np.log(row["probabilities"][label]) for row, label in zip(rows, expected_labels, strict=True)]
    assert np.mean(losses) == pytest.approx(run.metrics["test"]["loss"], abs=1e-5)
    large_image = save_image(
        tmp_path / "photo.JPG", Image.open(root / "test/bee/1.png").convert("RGB").resize((700, 500))
    )
    assert fc.predict(run.path, [large_image])[0]["label"] == "bee"
    recased_classes = make_class_directories("other", [""], ["ANT", "Bee", "élan"])
    assert fc.evaluate(run.path, recased_classes)["test"]["accuracy"] == 1


def test_predict_reads_arrays_and_csv_files(make_npz, make_striped_images, save_image, tmp_path):
    run = train("lenet_relu", make_npz(size=(96,)), **CONVERGING_SETTINGS)
    signals, labels = make_striped_images(6, (96,), seed=3)
    np.save("one.npy", signals[1])
    np.savez("batch.npz", signals)
    np.savetxt("unlabelled.csv", signals, "%d", ",")
    np.savetxt("labelled.tsv", np.c_[signals, labels], "%d", "\t")
    rows = fc.predict(run.path, ["batch.npz", "unlabelled.csv", "labelled.tsv", "one.npy"])
    assert [int(row["label"]) for row in rows] == [*labels] * 3 + [1]
    assert (rows[5]["index"], rows[11]["line"]) == (5, 6)

    np.save("scaled.npy", signals / 255)
    np.savetxt("short.csv", signals[:, :50], "%d", ",")
    save_image(tmp_path / "image.png", signals)
    for name, message in {
        "scaled.npy": "does not match the training data",
        "short.csv": "takes 96",
        "image.png": "is an image",
        "none": "not exist",
    }.items():
        with pytest.raises(fc.UsageError, match=message):
            fc.predict(run.path, name)


def test_predict_resamples_audio(tmp_path):
    def write_tone(path, frequency, sample_rate, phase):
        path.parent.mkdir(parents=True, exist_ok=True)
        times = np.arange(sample_rate // 20) / sample_rate
        soundfile.write(path, 0.9 * np.sin(2 * np.pi * frequency * times + phase), sample_rate)

    for index in range(30):
        label, frequency = ("low", 200) if index % 2 else ("high", 900)
        write_tone(tmp_path / f"tones/{label}/{index}.wav", frequency, 4000, index)
    write_tone(tmp_path / "new.flac", 200, 44100, 0.5)
    assert (
        fc.predict(train("lenet_relu", "tones", **CONVERGING_SETTINGS).path, "new.flac")[0]["label"] == "low"
    )


class CustomModel(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.conv, self.head = fc.nn.CompoundConv2d(1, 2, 3), nn.Linear(2 * 14 * 14, num_classes)

    def forward(self, input):
        return self.head(self.conv(input).view(len(input), -1))


def test_custom_module_trains_loads_and_evaluates_on_datasets(make_striped_images):
    images, labels = map(torch.from_numpy, make_striped_images(90))
    datasets = [
        TensorDataset(images[indices, None] / 255, labels[indices]) for indices in (slice(60), slice(60, 90))
    ]
    run = train(model := CustomModel(), {"train": datasets[0], "test": datasets[1]}, **CONVERGING_SETTINGS)
    assert run.model is model
    assert run.metrics["test"]["accuracy"] == 1
    assert_close(fc.load(run.path, CustomModel()).state_dict(), model.state_dict())
    assert fc.evaluate(run.path, datasets[1], model=CustomModel())["test"] == run.metrics["test"]
    assert train("lenet_relu", datasets[0], epochs=1).metrics["test"]["samples"] == 12
    for action, message in [
        (lambda: fc.load(run.path), "pass one as model="),
        (lambda: fc.load(run.path, CustomModel(4)), "do not fit this module"),
        (lambda: train(CustomModel(2), datasets), r"shape \(1, 2\) where this data needs \(1, 3\)"),
        (lambda: train(CustomModel(), torch.utils.data.DataLoader(datasets[0], None)), "batch_size=None"),
    ]:
        with pytest.raises(fc.UsageError, match=message):
            action()


def test_random_dataset_keeps_image_and_mask_aligned():
    class RandomMaskDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            image = torch.randn(1, 8, 8)
            return image, (image[0] > 0).long()

    run = train(
        nn.Conv2d(1, 2, 1),
        RandomMaskDataset(),
        task="segment",
        recipe="plain",
        learning_rate=0.3,
        batch_size=4,
    )
    assert run.metrics["test"]["miou"] > 0.9


def test_init_keeps_the_head_only_for_the_same_classes(make_class_directories, make_npz):
    base_run = train("lenet_compound", make_class_directories(), width=0.5, epochs=1)
    fine_tune = partial(train, "lenet_compound", init=base_run.path, epochs=1, learning_rate=1e-12, seed=1)
    assert_close(fine_tune(make_class_directories()).model.state_dict(), base_run.model.state_dict())
    retargeted = fine_tune(make_npz()).model
    assert_close(retargeted.fc2.weight, base_run.model.fc2.weight)
    assert not torch.allclose(retargeted.fc3.weight, base_run.model.fc3.weight, atol=0.01)
    with pytest.raises(fc.UsageError, match=r"fc1\.weight is \(60, 32\) in that run and \(60, 72\)"):
        fine_tune(make_npz(), size=20)


def test_run_inside_data_directory_evaluates_and_detects_leakage(make_class_directories, monkeypatch):
    monkeypatch.chdir(root := make_class_directories(splits=[""]))
    run = train("lenet_relu", ".", epochs=1)
    assert fc.evaluate(run)["test"] == run.metrics["test"]
    shutil.copy(root / "ant/0.png", root / "ant/new.png")
    with pytest.raises(fc.UsageError, match=r"would contain samples that .* has seen"):
        train("lenet_relu", ".", init=run)


def test_evaluate_remaps_imagefolder_class_indices(make_class_directories):
    shutil.rmtree((root := make_class_directories()) / "test/ant")
    datasets = [ImageFolder(root / split) for split in ("train", "test")]
    run = train("lenet_relu", datasets, **CONVERGING_SETTINGS)
    assert run.metrics["test"]["accuracy"] == fc.evaluate(run, datasets[1])["test"]["accuracy"] == 1


def test_predict_reads_single_csv_row_with_training_schema(make_striped_images):
    signals, labels = make_striped_images(30, (96,))
    np.savetxt("all.csv", np.c_[labels, signals], "%d", ",")
    np.savetxt("one.csv", np.c_[labels, signals][:1], "%d", ",")
    from_all_rows, from_one_row = (
        fc.predict(train("lenet_relu", "all.csv", epochs=1), name)[0] for name in ("all.csv", "one.csv")
    )
    assert from_one_row["probability"] == pytest.approx(from_all_rows["probability"], abs=1e-6)
