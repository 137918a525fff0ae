"""`fc.export_onnx`: standard operators, a dynamic batch size, and verification in ONNX Runtime."""

import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv.deploy.optimization import OptimizedModel
from frugalconv.deploy.verification import build_small_size_cases, build_verification_cases
from frugalconv.errors import UsageError, summarize_error
from frugalconv.introspection.model_calls import Inputs, call_model_copy, find_failing_call, parse_inputs
from frugalconv.introspection.module_copy import copy_for_inference, copy_module, unwrap_module
from frugalconv.introspection.outputs import collect_tensors, compute_max_relative_error
from frugalconv.introspection.probes import (
    BatchAxes,
    VerificationCase,
    find_batch_axes,
    find_mutated_state,
    resize_inputs,
)
from frugalconv.utils.files import write_atomically

_MAX_RELATIVE_ERROR = 1e-3
_MIN_DYNAMIC_BOUND = 4096  # A traced upper bound below this indicates a shape-dependent branch.
_MAX_PROTOBUF_BYTES = 2**31 - 2**24

_logger = logging.getLogger("frugalconv")


def export_onnx(
    model: nn.Module,
    path: str | Path,
    example_input: Tensor | Sequence[Tensor],
    metadata: Mapping[str, Any] | None = None,
    *,
    free_size: bool = False,
) -> Path:
    """Export a model in eval mode as one ONNX file, if ONNX Runtime reproduces its outputs.

    Args:
        model: Any module without mutable state. It is not modified.
        path: The file to write or replace.
        example_input: A tensor of shape (N, C, ...), or a tuple of the model's positional inputs. The batch
            axis of every input is dynamic.
        metadata: Entries for the file's `metadata_props`. Values that are not strings are stored as JSON.
        free_size: Make the spatial axes dynamic too.

    Returns:
        The path of the file.
    """
    if importlib.util.find_spec("onnxruntime") is None:
        raise UsageError(
            "ONNX export verifies the file in ONNX Runtime, which is not installed: run `pip install "
            "onnxruntime`, or export on Python 3.14 if there is no build for your version"
        )
    if isinstance(path, Tensor | tuple | list):
        raise UsageError("path comes before example_input: call export_onnx(model, path, example_input)")
    if isinstance(model, OptimizedModel):
        raise UsageError("an optimized model calls its kernels directly: export the original")
    source, path = copy_for_inference(unwrap_module(model), "cpu"), Path(path).expanduser()
    weight_bytes = sum(tensor.nbytes for tensor in source.state_dict().values())
    if weight_bytes > _MAX_PROTOBUF_BYTES:
        raise UsageError(f"the model has {weight_bytes / 2**30:.1f} GiB of weights; the ONNX limit is 2 GiB")
    if not path.parent.is_dir():
        raise UsageError(f"the directory {path.parent} does not exist")
    properties = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in (metadata or {}).items()
    }
    example = tuple(input.detach().cpu() for input in parse_inputs(example_input))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        output = call_model_copy(source, example)
        if not collect_tensors(output):
            raise UsageError(f"the model returns no tensor to export, only {type(output).__name__}")
        if mutated := find_mutated_state(source, example):
            raise UsageError(
                f"the model updates its buffer or attribute {mutated[0]!r} on each call, and an ONNX file "
                "has no state: make it an input and an output of forward"
            )
        batch_axes = find_batch_axes(source, example)
        if batch_axes[0] is None:
            _logger.warning("the model accepts only the batch size of example_input: exporting static shapes")
        content = _serialize_program(_export_program(source, example, batch_axes, free_size), properties)
        cases = [VerificationCase(example, output)]
        cases += build_verification_cases(source, example, batch_axes, 3, vary_size=free_size)
        cases += build_verification_cases(source, example, batch_axes, 1, vary_size=False)
        _verify_export(
            content, cases, build_small_size_cases(source, example, batch_axes) if free_size else []
        )
    write_atomically(path, content)
    return path


def _export_program(model: nn.Module, example: Inputs, batch_axes: BatchAxes, free_size: bool) -> Any:
    dynamic_axes = []
    for input, batch_axis in zip(example, batch_axes, strict=True):
        spatial_axes = range(2, input.dim()) if free_size and batch_axis == 0 else ()
        names = {axis: f"size{axis - 2}" for axis in spatial_axes}
        dynamic_axes.append(None if batch_axis is None else {batch_axis: "batch"} | names)
    model = copy_module(model, share_parameters=True)
    # The exporter rejects output objects of classes that are not registered with it.
    model.register_forward_hook(lambda _, __, output: tuple(collect_tensors(output)))
    with _wrap_exporter_errors(model):
        return torch.onnx.export(
            model,
            resize_inputs(example, batch_axes, 2),  # The exporter treats an axis of size 1 as static.
            input_names=["input"]
            if len(example) == 1
            else [f"input{index}" for index in range(len(example))],
            output_names=["output"],
            dynamic_shapes=dynamic_axes,
            dynamo=True,
            verbose=False,
        )


def _serialize_program(program: Any, properties: dict[str, str]) -> bytes:
    constraints = program.exported_program.range_constraints if program.exported_program else {}
    upper_bound = min((limits.upper for limits in constraints.values()), default=_MIN_DYNAMIC_BOUND)
    if upper_bound < _MIN_DYNAMIC_BOUND:
        raise UsageError(
            f"cannot export with dynamic shapes: the traced graph is valid only for dimension sizes <= "
            f"{upper_bound}. Remove the shape-dependent branch, or pass free_size=False if the dimension is "
            "spatial"
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain the paths of source files.
    program.model.metadata_props.update(properties)
    return program.model_proto.SerializeToString()


def _verify_export(
    content: bytes, cases: list[VerificationCase], small_cases: list[VerificationCase]
) -> None:
    """The exporter assumes large sizes, so on `small_cases` the file may fail, but not give wrong output."""
    session = None
    for index, (inputs, expected_output) in enumerate(cases + small_cases):
        prefix = f"nothing was written, since on input of shape {tuple(inputs[0].shape)} ONNX Runtime"
        try:
            session = session or open_session(content)
            relative_error = compute_max_relative_error(run_session(session, inputs), expected_output)
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            if index >= len(cases):
                continue
            raise UsageError(f"{prefix} fails ({summarize_error(error)})") from error
        if not relative_error <= _MAX_RELATIVE_ERROR:
            raise UsageError(f"{prefix} differs from torch by {relative_error:.2%} of the largest output")


@contextmanager
def _wrap_exporter_errors(model: nn.Module) -> Iterator[None]:
    """Silence the exporter, and turn its failure into one line that names the layer and the method."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # On failure it prints the whole partial graph.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # The exporter's stages raise exceptions of unrelated types.
        cause = error.__cause__ or error
        path, method = find_failing_call(model, cause)
        location = f" in {method}" if method else ""
        raise UsageError(
            f"torch cannot export {path or 'the model'} to ONNX{location} ({summarize_error(cause)})"
        ) from error
    finally:
        logging.disable(previous_level)


def open_session(model: bytes | Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spinning threads slow torch's.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run_session(session: Any, inputs: Inputs) -> list[Tensor]:
    feed = {node.name: input.numpy() for node, input in zip(session.get_inputs(), inputs, strict=True)}
    return list(map(torch.from_numpy, session.run(None, feed)))
