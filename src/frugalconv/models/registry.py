"""Register, look up, list and build models."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from typing import Any, overload

import torch
from torch import nn

from frugalconv.errors import UsageError, suggest_close_match, summarize_error
from frugalconv.models.from_timm import TIMM_PREFIX, check_input_size, get_timm_spec
from frugalconv.models.options import check_choice
from frugalconv.models.spec import ModelSpec
from frugalconv.ops.window import is_integer

ENTRY_POINT_GROUP = "frugalconv.models"
MODEL_REGISTRY: dict[str, ModelSpec] = {}

# The default recipe and in_shape of a user's model, by task.
_TASK_DEFAULTS = {
    "classify": ("plain", (3, 32, 32)),
    "segment": ("segmentation", (3, 128, 128)),
    "upscale": ("super_resolution", (1, 31, 31)),
}
_NAME_PATTERN = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,62}[a-z0-9_])?")
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")

_plugin_errors: dict[str, str | None] = {}  # By entry point; None if it loaded.
_logger = logging.getLogger("frugalconv")


@overload
def register_model[Builder: Callable[..., nn.Module]](name: Builder, **metadata: Any) -> Builder: ...
@overload
def register_model[Builder: Callable[..., nn.Module]](
    name: str, build: Builder, **metadata: Any
) -> Builder: ...
@overload
def register_model[Builder: Callable[..., nn.Module]](
    name: str | None = None, **metadata: Any
) -> Callable[[Builder], Builder]: ...
def register_model(  # type: ignore[misc]
    name: Any = None,
    build: Any = None,
    *,
    task: str = "classify",
    recipe: str | os.PathLike[str] | None = None,
    in_shape: Sequence[int] | None = None,
    summary: str = "",
    extra_options: Sequence[str] = (),
) -> Any:
    """Register a model, so that every function and command that takes a model name accepts it.

    Also a decorator: `@register_model("my_net")`, or `@register_model` to use the function's name. The
    package or script that registered a name may register it again, which replaces the model.

    Args:
        name: Up to 64 letters, digits, underscores and inner dots or hyphens. Case-insensitive.
        build: A function or class, called as `build(num_classes, in_shape, **options)`, that returns a new
            `nn.Module`. Its named parameters after the first two are the model's options.
        task: `"classify"`, `"segment"` or `"upscale"`.
        recipe: The default recipe's name or TOML file. Default: `"plain"`, `"segmentation"` or
            `"super_resolution"`, by task.
        in_shape: The default input shape, without the batch dimension. Default: `(3, 32, 32)`,
            `(3, 128, 128)` or `(1, 31, 31)`, by task. Training uses the shape of the data.
        summary: One line for `frugalconv models`.
        extra_options: The option names that `build` accepts through `**options`. Any other name is
            rejected, so that a misspelled setting cannot go unnoticed.

    Returns:
        `build`, unchanged; or a decorator if `build` is omitted.
    """
    if callable(name) and build is None:
        name, build = None, name
    check_choice("task", task, _TASK_DEFAULTS)
    default_recipe, default_shape = _TASK_DEFAULTS[task]
    shape = _validate_in_shape(default_shape if in_shape is None else in_shape)
    if not isinstance(recipe, str | os.PathLike | None):
        raise UsageError(f"recipe must be the name of a recipe or the path of a TOML file, got {recipe!r}")
    if not isinstance(summary, str):
        raise UsageError(f"summary must be a string, got {summary!r}")
    if not isinstance(extra_options, list | tuple) or not all(isinstance(key, str) for key in extra_options):
        raise UsageError(f"extra_options must be a list of option names, got {extra_options!r}")
    # The caller owns the name, not build.__module__: a notebook may register an imported class.
    caller = sys._getframe(1).f_globals.get("__name__", "__main__")
    package = caller.partition(".")[0].replace("__mp_main__", "__main__")

    def register_builder(build: Any) -> Any:
        spec = ModelSpec(
            build,
            shape,
            os.fspath(recipe or default_recipe),
            summary,
            task=task,
            extra_options=tuple(extra_options),
            package=package,
        )
        _add_user_model(getattr(build, "__name__", None) if name is None else name, spec)
        return build

    return register_builder if build is None else register_builder(build)


def register_builtin_model(name: str, spec: ModelSpec) -> None:
    if name in MODEL_REGISTRY:
        raise ValueError(f"two built-in models are named {name!r}")
    MODEL_REGISTRY[name] = spec


def _add_user_model(name: object, spec: ModelSpec) -> None:
    _check_builder(spec)
    key = name.lower() if isinstance(name, str) else ""
    if not _NAME_PATTERN.fullmatch(key) or _WINDOWS_DEVICE_PATTERN.fullmatch(key):
        raise UsageError(
            f"name={name!r} is not a valid model name. It is used as a directory name, so it must be 1 to 64 "
            "letters, digits, underscores and inner dots or hyphens, and not a Windows device such as 'aux'"
        )
    existing = MODEL_REGISTRY.get(key)
    if existing is not None and existing.package != spec.package:
        owner = "a built-in model" if existing.is_builtin else f"already registered by {existing.package}"
        raise UsageError(f"{spec.package} cannot register {key!r}, which is {owner}: choose another name")
    MODEL_REGISTRY[key] = spec


def _check_builder(spec: ModelSpec) -> None:
    requirement = "build must be a function or class that is called as build(num_classes, in_shape)"
    if isinstance(spec.build, nn.Module):
        raise UsageError(f"{requirement}, got an instance of {type(spec.build).__name__}")
    try:
        signature = inspect.signature(spec.build)
        arguments = signature.bind_partial("num_classes", "in_shape").arguments
        signature.bind_partial(**dict.fromkeys(spec.extra_options))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{requirement}, with any extra_options as keywords: {error}") from error
    if any(arguments.get(key, key) != key for key in ("num_classes", "in_shape")):
        raise UsageError(f"{requirement}, in that order, got the signature {signature}")


def _validate_in_shape(in_shape: object) -> tuple[int, ...]:
    if not (
        isinstance(in_shape, Sequence)
        and 2 <= len(in_shape) <= 4
        and all(is_integer(size) and size > 0 for size in in_shape)
    ):
        raise UsageError(f"in_shape must be (C, L), (C, H, W) or (C, D, H, W), got {in_shape!r}")
    return tuple(in_shape)


def _load_plugins() -> list[str]:
    """Load each entry point of `ENTRY_POINT_GROUP` once, and return the messages of those that failed."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        label = f"{entry_point.name} = {entry_point.value}"
        if label in _plugin_errors:
            continue
        _plugin_errors[label] = None  # Set first, because the plugin may look up models during its import.
        try:
            with torch.device("cpu"):  # The caller may be building a model on the meta device.
                target = entry_point.load()
            if callable(target) and not any(spec.build is target for spec in MODEL_REGISTRY.values()):
                recipe, in_shape = _TASK_DEFAULTS["classify"]
                package = entry_point.module.partition(".")[0]
                _add_user_model(entry_point.name, ModelSpec(target, in_shape, recipe, package=package))
        except (Exception, SystemExit) as error:
            _plugin_errors[label] = (
                f"The {ENTRY_POINT_GROUP} plugin '{label}' failed to load ({summarize_error(error)}): "
                "fix or uninstall its package."
            )
    return [message for message in _plugin_errors.values() if message]


def list_models(pattern: str = "*") -> list[str]:
    """List the names of the built-in and registered models, including those of installed plugins.

    Args:
        pattern: A case-insensitive shell-style pattern, such as `"lenet*"`.

    Returns:
        The matching names, in registration order. `timm/NAME` models are not listed.
    """
    for message in _load_plugins():
        _logger.warning("%s", message)
    return [name for name in MODEL_REGISTRY if fnmatchcase(name, pattern.lower())]


def find_model(name: str) -> ModelSpec:
    """Return the spec of a built-in, registered, plugin or `timm/NAME` model, or raise `UsageError`."""
    if not isinstance(name, str):
        raise UsageError(f"the model name must be a string, got {type(name).__name__}")
    key = name.lower()
    if key.startswith(TIMM_PREFIX):
        return get_timm_spec(key.removeprefix(TIMM_PREFIX))
    plugin_errors = [] if key in MODEL_REGISTRY else _load_plugins()
    if key not in MODEL_REGISTRY:
        message = (
            f"no model is named {name!r}.{suggest_close_match(name, MODEL_REGISTRY)} `frugalconv models` "
            f"lists them. For a custom model, call fc.register_model({name!r}, ...) or pass --import MODULE."
        )
        raise UsageError(" ".join([message, *plugin_errors]))
    return MODEL_REGISTRY[key]


def create_model(
    name: str, num_classes: int = 10, in_shape: Sequence[int] | None = None, **options: Any
) -> nn.Module:
    """Build a model by name.

    Args:
        name: A name from `list_models()`, or `"timm/NAME"`. Case-insensitive.
        num_classes: The number of output classes. The built-in super-resolution models ignore it.
        in_shape: The input shape without the batch dimension: `(C, L)`, `(C, H, W)` or `(C, D, H, W)`.
            Default: the shape in the model's paper, or the one that it was registered with.
        **options: The model's options, such as `width` (a channel multiplier) and `stem`.

    Returns:
        A new module in training mode. It maps `(N, *in_shape)` to logits of shape `(N, num_classes)` for
        classification or `(N, num_classes, H, W)` for segmentation, or to `(N, *in_shape)` for
        super-resolution. In training mode, `deeplabv3` returns the main and the auxiliary logits.
    """
    model = build_model(name, num_classes, in_shape, options)
    if name.lower().startswith(TIMM_PREFIX) and in_shape is not None:
        check_input_size(model, tuple(in_shape), find_model(name).in_shape)
    return model


def build_model(
    name: str, num_classes: int, in_shape: Sequence[int] | None, options: dict[str, Any]
) -> nn.Module:
    """Like `create_model`, without the forward pass that checks `in_shape` for a timm model."""
    spec = find_model(name)
    shape = _validate_in_shape(spec.in_shape if in_shape is None else in_shape)
    if not is_integer(num_classes) or num_classes < 1:
        raise UsageError(f"num_classes must be a positive integer, got {num_classes!r}")
    signature = inspect.signature(spec.build)
    if unknown := options.keys() - spec.options:
        message = f"{name} has no option {min(unknown)!r}; it takes {', '.join(spec.options) or 'none'}"
        has_catch_all = inspect.Parameter.VAR_KEYWORD in {
            parameter.kind for parameter in signature.parameters.values()
        }
        if has_catch_all and not spec.is_builtin:
            message += ". To pass it through **options, list it in register_model(extra_options=)"
        raise UsageError(message)
    try:
        signature.bind(num_classes, shape, **options)
    except TypeError as error:
        raise UsageError(f"cannot build {name}: {error}. Pass that option, or give it a default") from error
    model = spec.build(num_classes, shape, **options)
    if not isinstance(model, nn.Module):
        raise UsageError(f"the build function of {name} must return an nn.Module, got {type(model).__name__}")
    return model


def describe_models(pattern: str = "*") -> list[dict[str, Any]]:
    """Return the name, parameter count, default input shape, summary and paper of each matching model."""
    names = list_models(pattern) or list_models(f"*{pattern}*")
    if not names:
        raise UsageError(f"no model matches {pattern!r}. `frugalconv models` lists them all.")
    return [
        {"name": name, "parameters": _count_parameters(name)}
        | {key: getattr(MODEL_REGISTRY[name], key) for key in ("in_shape", "summary", "paper")}
        for name in names
    ]


def _count_parameters(name: str) -> int | None:
    """Count for 10 classes at the default input shape; None if a user's model fails on the meta device."""
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in create_model(name).parameters())
    except Exception:
        if MODEL_REGISTRY[name].is_builtin:
            raise
        return None
