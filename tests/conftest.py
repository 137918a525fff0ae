import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would starve the other worker.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def force_algorithm(monkeypatch):
    """Makes hypercomplex layers prefer "kernel", "pairwise" or "expanded", whatever their size."""
    from frugalconv.ops.hypercomplex import dispatch

    def force(algorithm):
        def select_algorithm(input, weight, window, products, channels_last):
            return "expanded" if algorithm == "kernel" and not products else algorithm

        for name in ("_select_algorithm", "_select_algorithm_cached"):
            monkeypatch.setattr(dispatch, name, select_algorithm)

    return force


@pytest.fixture
def experimental_gpu(monkeypatch):
    """Enables the GPU paths that are off by default."""
    monkeypatch.setenv("FRUGALCONV_EXPERIMENTAL_GPU", "1")
    monkeypatch.setenv("FRUGALCONV_TENSOR_CORES", "1")


@pytest.fixture
def triton_backend(monkeypatch):
    """Without a GPU, sends tropical layers on CPU tensors to Triton's interpreter."""
    from frugalconv.ops.tropical import cuda, dispatch, tensor_cores

    if not torch.cuda.is_available():
        monkeypatch.setattr(dispatch, "_import_backend", lambda device: cuda)
        monkeypatch.setattr(tensor_cores, "is_cuda_backend_selected", lambda tensor: True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and returns what it printed."""

    def run(source, timeout=300, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        root = {"PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run(
            [sys.executable, script],
            env=os.environ | root | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


@pytest.fixture
def make_striped_images():
    """Makes noisy uint8 samples whose class is the position of a bright band, and their labels."""

    def make(count, size=(16, 16), classes=3, seed=0):
        labels = np.arange(count) % classes
        images = np.random.default_rng(seed).integers(0, 64, (count, *size), dtype=np.uint8)
        band = size[0] // classes
        for image, label in zip(images, labels, strict=True):
            image[label * band : (label + 1) * band] += 160
        return images, labels

    return make


@pytest.fixture
def temporary_cwd(tmp_path, monkeypatch):
    """Change the working directory to the test's `tmp_path`."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save_image():
    from PIL import Image  # The GPU tests run without it.

    def save(path, pixels, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
        return path

    return save


@pytest.fixture
def make_class_directories(tmp_path, make_striped_images, save_image):
    def make(name="pictures", splits=("train", "test"), classes=("ant", "bee", "élan")):
        for seed, split in enumerate(splits):
            for index, (image, label) in enumerate(zip(*make_striped_images(30, seed=seed), strict=True)):
                save_image(tmp_path / name / split / classes[label] / f"{index}.png", image)
        return tmp_path / name

    return make


@pytest.fixture
def make_segmentation_dataset(tmp_path, save_image):
    """Writes images of two squares, and masks with the `values` of background, red, green and a border."""

    def make(image="scenes/images/{}.png", mask="scenes/masks/{}.png", values=(0, 1, 2, 255), count=20):
        generator = np.random.default_rng(0)
        for index in range(count):
            pixels, classes = generator.integers(0, 60, (32, 40, 3), np.uint8), np.zeros((32, 40), int)
            for channel in (0, 1):
                top, left = generator.integers(0, 18), 20 * channel + generator.integers(0, 6)
                pixels[top : top + 14, left : left + 14, channel] += 180
                classes[top : top + 14, left : left + 14] = channel + 1
            classes[0] = 3
            save_image(tmp_path / image.format(index), pixels)
            save_image(tmp_path / mask.format(index), np.array(values, np.uint8)[classes])
        return tmp_path / image.split("/")[0]

    return make


@pytest.fixture
def super_resolution_directory(tmp_path, save_image):
    """A directory of color images with sharp edges, of several sizes."""
    generator = np.random.default_rng(0)
    for index in range(8):
        cells = generator.integers(0, 256, (9 + index, 11, 3), np.uint8)
        save_image(tmp_path / f"blocks/{index}.png", cells.repeat(5, 0).repeat(5, 1))
    return tmp_path / "blocks"


@pytest.fixture
def read_data():
    """Decodes each split as a run would, and returns the dataset, its `InputSpec` and the arrays."""
    from frugalconv.data import (
        assign_unsplit_to_train,
        build_dataset_splits,
        infer_input_spec,
        load_manifest,
        read_split,
    )

    def read(source, task="classify", test_data=None, size=None, sample_rate=None, ignore_label=None):
        manifest = assign_unsplit_to_train(load_manifest(source, task, test_data))
        dataset = build_dataset_splits(str(source), task, manifest, ignore_label)
        input_spec = infer_input_spec(dataset, size, sample_rate, 31)
        splits = {
            name: read_split(dataset, name, input_spec, dataset.labels, 2, bool(size))
            for name in dataset.splits
        }
        arrays = {name: [part[np.arange(len(part))] for part in split] for name, split in splits.items()}
        return dataset, input_spec, arrays

    return read


@pytest.fixture
def make_npz(tmp_path, make_striped_images):
    def make(name="data.npz", splits=("train", "test"), size=(16, 16), **replaced):
        arrays = {}
        for seed, split in enumerate(splits):
            count = 60 if split == "train" else 24
            arrays[f"{split}_images"], arrays[f"{split}_labels"] = make_striped_images(count, size, seed=seed)
        np.savez(tmp_path / name, **arrays | replaced)
        return tmp_path / name

    return make
