"""`fc.optimize`: a frozen torch module, verified against the original."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from frugalconv._torch_compat import tree_map_only
from frugalconv.deploy.freeze_plan import FreezePlan, apply_freeze_plan, build_freeze_plan
from frugalconv.deploy.quantization import parse_calibration_batches, quantize_model
from frugalconv.deploy.verification import build_verification_cases
from frugalconv.errors import UsageError
from frugalconv.families.registry import get_layer_rules
from frugalconv.introspection.model_calls import Inputs, call_model_copy, parse_inputs
from frugalconv.introspection.module_copy import copy_for_inference, unwrap_module
from frugalconv.introspection.outputs import compute_max_relative_error
from frugalconv.introspection.probes import VerificationCase, find_batch_axes
from frugalconv.ops import backend, layout

_VERIFICATION_FAILURE = "the model's output changes when its layers are frozen"

_logger = logging.getLogger("frugalconv")


class OptimizedModel(nn.Module):
    """A model for inference only. Its output has the memory format of its input."""

    def __init__(self, model: nn.Module, channels_last: bool, arity: int) -> None:
        super().__init__()
        self.model, self.channels_last, self.arity = model, channels_last, arity
        self.requires_grad_(False).eval()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if backend.is_exporting_or_jit_tracing() or backend.is_counting():
            raise UsageError("an optimized model calls its kernels directly: export or profile the original")
        if kwargs or len(inputs) != self.arity:  # Other arguments could bypass a folded batch norm.
            raise UsageError(
                f"an optimized model takes only the arguments of example_input: {self.arity}, by position"
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run_model)(inputs)
        return self._run_model(inputs)

    def _run_model(self, inputs: Inputs) -> Any:
        changes_format = (
            self.channels_last and inputs[0].dim() == 4 and not layout.is_channels_last(inputs[0])
        )
        if changes_format:
            inputs = inputs[0].to(memory_format=torch.channels_last), *inputs[1:]
        with torch.no_grad():
            output = self.model(*inputs)
        if not changes_format:
            return output
        if isinstance(output, Tensor):
            return output.contiguous()
        return tree_map_only(Tensor, Tensor.contiguous, output)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError(
                "an optimized model cannot be trained: train the original, and optimize it again"
            )
        return super().train(False)


def optimize(
    model: nn.Module,
    example_input: Tensor | Sequence[Tensor],
    precision: str | None = None,
    calibration: Iterable[Any] | None = None,
) -> OptimizedModel:
    """Return a fast copy of a model for inference, with batch norms folded and weights packed.

    Args:
        model: Any module. It is not modified.
        example_input: A tensor of shape (N, C, ...), or a tuple of the model's positional inputs. The copy is
            tuned for this shape and the model's device, and accepts other batch sizes and spatial sizes.
        precision: "int16" runs tropical layers on 16-bit integers. None keeps the model's dtype.
        calibration: Batches like `example_input`, or (batch, labels) pairs, that set the integer ranges.
            By default, `example_input`.

    Returns:
        A module with the outputs of `model` in eval mode. It can be pickled, but not moved, trained,
        profiled or exported.
    """
    model, inputs = unwrap_module(model), parse_inputs(example_input)
    if precision not in (None, "int16"):
        raise UsageError(f"precision must be 'int16', or None to keep the model's dtype; got {precision!r}")
    if calibration is not None and precision is None:
        raise UsageError("calibration requires precision='int16', got precision=None")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        source = copy_for_inference(model)
        plan, expected_output = build_freeze_plan(source, inputs)
        cases = [VerificationCase(inputs, expected_output)]
        cases += build_verification_cases(source, inputs, find_batch_axes(source, inputs), 2, vary_size=True)
        # The plan is verified in floating point, since quantization error would hide a wrong fold.
        frozen = _freeze_and_verify(source, plan, cases)
        if frozen is None:
            if precision:
                raise UsageError(f"{_VERIFICATION_FAILURE}, so precision={precision!r} cannot be used")
            _logger.warning("%s, so they are not optimized", _VERIFICATION_FAILURE)
            return OptimizedModel(source, False, len(inputs))
        if precision is None:
            return frozen
        batches = [inputs] if calibration is None else parse_calibration_batches(calibration, len(inputs))
        quantized = quantize_model(source, plan, frozen.channels_last, precision, batches)
        return OptimizedModel(quantized, frozen.channels_last, len(inputs))


def _freeze_and_verify(
    source: nn.Module, plan: FreezePlan, cases: list[VerificationCase]
) -> OptimizedModel | None:
    """Return the first frozen model that passes all `cases`, or None.

    A model that calls `view` may fail in channels-last, and any model may use a layer in an undetected way.
    """
    example = cases[0].inputs
    has_half_precision = any(
        parameter.is_floating_point() and parameter.dtype.itemsize < 4 for parameter in source.parameters()
    )
    tolerance = 0.1 if has_half_precision else 1e-3
    try_channels_last = example[0].dim() == 4 and _prefers_channels_last(source)
    for channels_last in [True, False] if try_channels_last else [False]:
        try:
            frozen = OptimizedModel(
                apply_freeze_plan(source, plan, channels_last), channels_last, len(example)
            )
            if all(
                compute_max_relative_error(call_model_copy(frozen, inputs), expected_output) <= tolerance
                for inputs, expected_output in cases
            ):
                return frozen
        except (RuntimeError, AttributeError, TypeError, ValueError) as error:
            _logger.debug("freezing with channels_last=%s failed: %s", channels_last, error)
    return None


def _prefers_channels_last(model: nn.Module) -> bool:
    is_supported = all(get_layer_rules(layer).supports_channels_last(layer) for layer in model.modules())
    return is_supported and any(get_layer_rules(layer).prefers_channels_last for layer in model.modules())
