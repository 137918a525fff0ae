"""`frugalconv export`: writes a stored run's model as ONNX or as an int16 safetensors file."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frugalconv.cost import measure_median_seconds
from frugalconv.data import Data
from frugalconv.deploy.onnx_export import export_onnx, open_session, run_session
from frugalconv.deploy.optimization import optimize
from frugalconv.deploy.safetensors_export import serialize_int16_model
from frugalconv.errors import UsageError
from frugalconv.inference.front_end import AudioFrontEnd
from frugalconv.inference.loading import load_run
from frugalconv.inference.quantization import parse_int16_precision, quantize_model_int16
from frugalconv.inference.run_data import RunData
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import CHECKPOINT_FILE, TRAINING_HASHES_FILE, WEIGHTS_FILE, RunDirectory, load
from frugalconv.utils.files import write_atomically

# Stored in exported files and printed by --json.
_OUTPUT_DESCRIPTIONS = {
    "classify": "a score for each class, in their order; softmax gives probabilities",
    "segment": "a score for each class, in their order, at each pixel",
    "upscale": "the sharpened luminance, divided by 255",
}


def export_run(
    run: str | Path, out: str | Path, precision: str | None, calibration_data: Data, overwrite: bool
) -> dict[str, Any]:
    """Write `out`. Return its path and metadata, and for ONNX the latencies at batch size 1."""
    config, task, model = load_run(run, None, torch.device("cpu"))
    output_path, is_int16 = Path(out).expanduser(), parse_int16_precision(precision)
    _check_output_path(output_path, RunDirectory(run), is_int16, overwrite)
    if calibration_data is not None and not is_int16:
        raise UsageError("--data names calibration data, so it requires --precision int16")
    metadata = _build_metadata(config)
    front_end = AudioFrontEnd(config).eval() if config.preprocessing.log_mel else None
    if front_end is not None:
        metadata |= _build_front_end_metadata(config, is_in_graph=not is_int16)
    result = {"path": str(output_path)} | metadata
    if is_int16:
        dataset = RunData(run, calibration_data).select_calibration_data()
        quantized_model, test_input = quantize_model_int16(task, model, dataset)
        tensors = {} if front_end is None else _build_front_end_tensors(front_end)
        write_atomically(output_path, serialize_int16_model(quantized_model, test_input, metadata, tensors))
        return result

    exported_model = load(run)  # Loaded again because `model` may be channels-last.
    if front_end is None:
        samples = np.random.default_rng(0).uniform(0, task.input_spec.full_scale, (1, *config.model.in_shape))
        example_input = task.preprocessing(samples, torch.device("cpu"))
        optimized_model: nn.Module = optimize(model, example_input)
    else:
        example_input = _generate_test_waveform(front_end)
        exported_model = nn.Sequential(OrderedDict(front_end=front_end, model=exported_model))
        optimized_model = nn.Sequential(front_end, optimize(model, front_end(example_input)))
    export_onnx(exported_model, output_path, example_input, metadata, free_size=config.task == "upscale")
    session = open_session(output_path)
    onnx_seconds, optimized_seconds = measure_median_seconds(
        [lambda: run_session(session, (example_input,)), lambda: optimized_model(example_input)]
    )
    return result | {"onnxruntime_ms": 1e3 * onnx_seconds, "optimize_ms": 1e3 * optimized_seconds}


def _check_output_path(path: Path, run_directory: RunDirectory, is_int16: bool, overwrite: bool) -> None:
    if is_int16 and path.suffix.lower() != ".safetensors":
        raise UsageError(f"with --precision int16, --out must end in .safetensors, got {path}")
    if not is_int16 and path.suffix.lower() != ".onnx":
        raise UsageError(f"without --precision int16, --out must end in .onnx, got {path}")
    run_files = WEIGHTS_FILE, CHECKPOINT_FILE, TRAINING_HASHES_FILE
    if path.parent.resolve() == run_directory.path.resolve() and path.name in run_files:
        raise UsageError(f"{path} is a file of the run: choose another --out")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} already exists: choose another --out, or replace it with --overwrite")


def _build_metadata(config: RunConfig) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "task": config.task,
        "classes": config.classes,
        "labels": config.labels,
        "preprocessing": config.preprocessing.to_dict(),
        "in_shape": config.model.in_shape,
        "output": _OUTPUT_DESCRIPTIONS[config.task],
    }
    if config.task == "upscale":
        metadata["scale"] = config.recipe.scale
    return metadata


def _build_front_end_metadata(config: RunConfig, is_in_graph: bool) -> dict[str, Any]:
    """`in_shape` and `preprocessing` describe what the caller feeds, so steps in the graph leave them."""
    preprocessing = config.preprocessing.to_dict()
    front_end = {"kind": "log_mel", "in_graph": is_in_graph, "out_shape": config.model.in_shape}
    if not is_in_graph:
        return {"front_end": front_end}
    log_mel = preprocessing.pop("log_mel")
    return {
        "in_shape": (1, log_mel["clip_length"]),
        "preprocessing": preprocessing | {"mean": None, "std": None},
        "front_end": front_end | {"log_mel": log_mel} | {key: preprocessing[key] for key in ("mean", "std")},
    }


def _build_front_end_tensors(front_end: AudioFrontEnd) -> dict[str, Tensor]:
    waveform = _generate_test_waveform(front_end)
    tensors = front_end.state_dict() | {"test_input": waveform, "test_output": front_end(waveform)}
    return {f"front_end.{name}": tensor for name, tensor in tensors.items()}


def _generate_test_waveform(front_end: AudioFrontEnd) -> Tensor:
    """Return noise that decays by 80 dB, so that it covers the levels of real recordings."""
    noise = np.random.default_rng(0).uniform(-1, 1, (1, 1, front_end.clip_length))
    return torch.from_numpy(noise * np.geomspace(1, 1e-4, front_end.clip_length)).float()
