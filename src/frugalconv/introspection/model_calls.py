"""Calling a model, observing its layers' inputs, and reporting where it fails."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from frugalconv.errors import UsageError, summarize_error
from frugalconv.introspection.module_copy import copy_module
from frugalconv.utils.memory import is_allocation_failure

Inputs = tuple[Tensor, ...]


def parse_inputs(example: Any, argument_name: str = "example_input") -> Inputs:
    inputs = tuple(example) if isinstance(example, Sequence) else (example,)
    if not inputs or not all(isinstance(input, Tensor) for input in inputs):
        raise UsageError(
            f"{argument_name} must be a tensor with a batch dimension, or a tuple of tensors; "
            f"got {type(example).__name__}"
        )
    return inputs


def call_model(model: nn.Module, inputs: Inputs) -> Any:
    """Call `model` on clones, since it may modify its inputs. A rejected input raises `UsageError`."""
    with wrap_forward_errors(model, inputs):
        return model(*(input.clone() for input in inputs))


def call_model_copy(model: nn.Module, inputs: Inputs) -> Any:
    """Call a copy, so that every call starts from the same buffers and attributes and modifies none."""
    return call_model(copy_module(model, share_parameters=True), inputs)


@contextmanager
def observe_inputs(
    layers: Mapping[str, nn.Module], observe: Callable[[str, Tensor], object]
) -> Iterator[None]:
    """Call `observe` with the path and the input, by position or keyword, before every call of a layer."""

    def run_hook(path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        observe(path, args[0] if args else next(iter(kwargs.values())))

    with ExitStack() as hooks:
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(run_hook, path), with_kwargs=True))
        yield


def find_failing_call(model: nn.Module, error: BaseException) -> tuple[str, str]:
    """Return the path of the innermost module of `model` in the traceback of `error`, and its method's name.

    Either is "" if the traceback does not contain it.
    """
    paths = {id(layer): path for path, layer in model.named_modules()}
    path = method = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if id(layer := frame.f_locals.get("self")) in paths:
            path = paths[id(layer)]
            is_call_wrapper = frame.f_globals.get("__name__") == nn.Module.__module__
            method = (
                type(layer).__name__ if is_call_wrapper else f"{type(layer).__name__}.{frame.f_code.co_name}"
            )
    return path, method


@contextmanager
def wrap_forward_errors(model: nn.Module, inputs: Inputs, advice: str = "") -> Iterator[None]:
    """Turn an exception from a forward pass of `model` into one line that names the layer and the cause."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Models reject input with exceptions of all types.
        shapes = ", ".join(str(tuple(input.shape)) for input in inputs)
        path, _ = find_failing_call(model, error)
        location = f" in {path}" if path else ""
        outcome = "runs out of memory" if is_allocation_failure(error) else "fails"
        raise UsageError(
            f"the model {outcome} on input of shape {shapes}{location} ({summarize_error(error)}){advice}"
        ) from error
