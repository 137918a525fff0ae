import json

import numpy as np
import pytest
import safetensors
import soundfile
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.cli.printing import print_export
from frugalconv.deploy.onnx_export import open_session, run_session
from frugalconv.inference.export import export_run
from frugalconv.inference.profiler import profile_name_or_run
from frugalconv.runs.directory import RunDirectory

SETTINGS = {"epochs": 1, "progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for index in range(10):
        (root / str(index % 2)).mkdir(exist_ok=True)
        tone = np.sin(np.arange(5000) * (0.2 + index % 2) + index) / 2
        soundfile.write(root / f"{index % 2}/{index}.wav", tone + generator.normal(0, 0.01, 5000), 8000)
    soundfile.write(root / "0/silence.wav", np.zeros(5000), 8000)
    return root


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    return fc.train("lenet_f3", clips, out=tmp_path_factory.mktemp("run"), **SETTINGS)


def predict_clips(run, clips, **options):
    """Return the waveforms of all clips, and their probabilities from `fc.predict`."""
    rows = fc.predict(run, clips, device="cpu", **options)
    waveforms = np.stack([soundfile.read(row["input"], dtype="float32")[0] for row in rows])[:, None]
    return torch.from_numpy(waveforms), torch.tensor([list(row["probabilities"].values()) for row in rows])


def test_evaluate_predict_and_loaded_front_end_agree(run, clips, tmp_path):
    assert fc.evaluate(run, device="cpu")["test"] == run.metrics["test"]
    waveforms, expected = predict_clips(run, clips)
    assert_close(fc.load(run)(fc.load_front_end(run)(waveforms)).softmax(1), expected)
    np.save(tmp_path / "clip.npy", waveforms[0, 0].numpy())
    assert fc.predict(run, tmp_path / "clip.npy")[0]["probability"] == pytest.approx(expected[0].max().item())
    with pytest.raises(fc.UsageError, match=r"shape \(N, 1, 5000\)"):
        fc.load_front_end(run)(waveforms[..., :100])


def test_1d_model_is_standardized_by_band(clips, tmp_path):
    def build_model():
        return nn.Sequential(nn.Conv1d(32, 2, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())

    for label in "01":
        (tmp_path / "test" / label).mkdir(parents=True)
        soundfile.write(tmp_path / f"test/{label}/constant.wav", np.full(100, 0.1 + int(label) / 2), 8000)
    settings = SETTINGS | {"test_data": tmp_path / "test", "out": tmp_path / "run"}
    run = fc.train(build_model(), clips, front_end="log_mel", **settings)
    waveforms, expected = predict_clips(run, clips, model=build_model())
    features = fc.load_front_end(run)(waveforms)
    assert_close(run.model(features).softmax(1), expected)
    assert_close(features.mean((0, 2)), torch.zeros(32), atol=1e-4, rtol=0)
    assert_close(features.std((0, 2), correction=0), torch.ones(32), atol=1e-4, rtol=0)


def test_predict_reports_truncation_and_integer_scale(run, tmp_path, caplog):
    soundfile.write(tmp_path / "short.wav", np.zeros(3), 8000)
    fc.predict(run, tmp_path)
    assert "only the first" not in caplog.text
    soundfile.write(tmp_path / "long.wav", np.zeros(32000), 16000)
    fc.predict(run, tmp_path)
    assert f"0.625 s are classified of 1 longer file(s), such as {tmp_path / 'long.wav'} (2 s)" in caplog.text
    soundfile.write(tmp_path / "unscaled.wav", np.full(100, 20000.0), 8000, "FLOAT")
    with pytest.raises(fc.UsageError, match=r"unscaled\.wav has samples up to 20000"):
        fc.predict(run, tmp_path)


def test_init_keeps_the_front_end(run, clips, tmp_path):
    child = fc.train("lenet_f3", clips, init=run, recipe="lenet_1d", out=tmp_path, **SETTINGS)
    assert RunDirectory(child).read_config().preprocessing == RunDirectory(run).read_config().preprocessing
    with pytest.raises(fc.UsageError, match="was trained with front_end='log_mel'"):
        fc.train("lenet_f3", clips, init=run, front_end="waveform", out=tmp_path / "other", **SETTINGS)


def test_profile_lists_the_front_end_as_uncounted(run):
    cost, shape = profile_name_or_run(str(run.path), None, None, False, None, {})
    assert (shape, cost.uncounted) == ((1, 32, 32), {"log-mel front end": 1})


def test_onnx_file_takes_waveforms(run, clips, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    print_export(export_run(run, tmp_path / "model.onnx", None, None, False))
    printed = capsys.readouterr().out
    assert "(batch, 1, 5000): mono audio from -1 to 1 at 8000 Hz, truncated or zero-padded\n" in printed
    assert "contains the log-mel front end" in printed
    session, (waveforms, expected) = open_session(tmp_path / "model.onnx"), predict_clips(run, clips)
    assert_close(run_session(session, (waveforms,))[0].softmax(1), expected, atol=1e-4, rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["front_end"])["in_graph"]
    assert json.loads(metadata["preprocessing"])["mean"] is None


def test_int16_file_defines_the_front_end(run, tmp_path):
    export_run(run, tmp_path / "model.safetensors", "int16", None, False)
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        spec = json.loads(file.metadata()["preprocessing"])["log_mel"]
        names = "log_mel.window", "log_mel.filters", "mean", "std", "test_input", "test_output"
        window, filters, mean, std, waveform, expected = (
            file.get_tensor(f"front_end.{key}") for key in names
        )
    padded = np.pad(waveform[0, 0], spec["fft_size"] // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, spec["fft_size"])[:: spec["hop_length"]]
    log_mel = np.log1p(filters @ abs(np.fft.rfft(frames * window)).T ** 2)
    np.testing.assert_allclose((log_mel - mean) / std, expected[0, 0], atol=1e-4)
