import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import frugalconv as fc
from frugalconv.data.transforms import degradation
from frugalconv.tasks import super_resolution

pytestmark = pytest.mark.usefixtures("temporary_cwd")


def build_imresize_matrix(length, factor):
    """MATLAB's imresize: Keys' cubic kernel, widened when downsampling, with a mirrored border."""
    matrix, stretch = np.zeros((round(length * factor), length)), min(factor, 1)
    mirrored = np.r_[0:length, length - 1 : -1 : -1]
    for row, weights in enumerate(matrix):
        for source in range(-20, length + 20):
            x = abs(source + 0.5 - (row + 0.5) / factor) * stretch
            weight = (
                1.5 * x**3 - 2.5 * x**2 + 1
                if x <= 1
                else -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
                if x < 2
                else 0
            )
            weights[mirrored[source % (2 * length)]] += weight
    return matrix / matrix.sum(1, keepdims=True)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_degradation_matches_matlab_imresize(super_resolution_directory, scale):
    pixels = np.asarray(Image.open(super_resolution_directory / "0.png"))[
        : 45 // scale * scale, : 55 // scale * scale
    ]
    target = np.floor(pixels @ np.array([65.481, 128.553, 24.966]) / 255 + 16.5)
    row_matrix, column_matrix = (
        build_imresize_matrix(n // scale, scale) @ build_imresize_matrix(n, 1 / scale) for n in target.shape
    )
    np.testing.assert_allclose(
        degradation.read_pair(super_resolution_directory / "0.png", scale),
        [row_matrix @ target @ column_matrix.T, target],
        atol=1e-3,
    )


def test_ssim_matches_scipy_reference():
    x = np.random.default_rng(0).uniform(0, 255, (20, 25))
    y = x / 2 + 30 * np.sin(x)
    mx, my, xx, yy, xy = (
        gaussian_filter(plane, 1.5, radius=5)[5:-5, 5:-5] for plane in (x, y, x * x, y * y, x * y)
    )
    structure = (2 * (xy - mx * my) + 58.5225) / (xx - mx**2 + yy - my**2 + 58.5225)
    expected = ((2 * mx * my + 6.5025) / (mx**2 + my**2 + 6.5025) * structure).mean()
    assert super_resolution.compute_ssim(torch.tensor(x), torch.tensor(y)).item() == pytest.approx(expected)


def test_model_exceeds_bicubic_psnr_and_tiling_preserves_output(
    super_resolution_directory, save_image, tmp_path, monkeypatch
):
    options = {"width": 0.125, "units": 2, "patch": 12, "epochs": 8, "learning_rate": 1e-2}
    run = fc.train("rcrn", super_resolution_directory, scale=3, progress=False, device="cpu", **options)
    metrics = run.metrics["test"]
    assert metrics["psnr"] > metrics["bicubic_psnr"] + 0.3

    target = Image.open(super_resolution_directory / "0.png").crop((0, 0, 54, 45))
    small = target.resize((18, 15), Image.Resampling.BICUBIC)
    for mode in ("L", "RGB", "RGBA"):
        save_image(tmp_path / f"small/{mode}.png", small.convert(mode))
    untiled = [Image.open(row["output"]) for row in fc.predict(run.path, "small")]
    assert [(image.mode, image.size) for image in untiled] == [
        (mode, (54, 45)) for mode in ("L", "RGB", "RGBA")
    ]
    errors = [
        np.square(np.asarray(image, float) - target).mean() for image in (untiled[1], small.resize((54, 45)))
    ]
    assert errors[0] < errors[1]

    monkeypatch.setattr(super_resolution, "_TILE_SIZE", 12)
    for row, expected in zip(fc.predict(run.path, "small"), untiled, strict=True):
        np.testing.assert_allclose(np.asarray(Image.open(row["output"]), int), expected, atol=1)
    assert fc.evaluate(run.path)["test"] == pytest.approx(metrics, abs=1e-3)
