"""Builds a run's model: from training arguments, or from its stored `ModelConfig`."""

import glob
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from frugalconv.conversion import convert_layers
from frugalconv.errors import UsageError
from frugalconv.families.registry import get_conversion_spec, is_builtin_conversion
from frugalconv.models import create_model, find_model
from frugalconv.models.from_timm import TIMM_PREFIX
from frugalconv.models.registry import build_model
from frugalconv.nn.pointwise import is_unsafe_in_channels_last
from frugalconv.runs.config import ConversionConfig, ModelConfig

_LAYER_FILTERS = ("include", "exclude")


def get_option_names(model_name: str | None, convert: str | None) -> tuple[list[str], list[str]]:
    """Return the option names of the model, and those of the conversion."""
    model_options = find_model(model_name).options if model_name else []
    conversion_options = [*_LAYER_FILTERS, *get_conversion_spec(convert).options] if convert else []
    return model_options, conversion_options


def _get_model_names(name: str, options: dict[str, Any]) -> list[str]:
    """Return the registry names that a model is built from: `name`, and that of any backbone."""
    backbone = options.get("backbone")
    if isinstance(backbone, str) and _is_builtin_name(name):
        return [name, backbone]
    return [name]


def _is_builtin_name(name: str) -> bool:
    with suppress(UsageError):
        return not _is_timm_name(name) and find_model(name).is_builtin
    return False


def _is_timm_name(name: str) -> bool:
    return name.lower().startswith(TIMM_PREFIX)


def is_builtin_model(name: object, options: dict[str, Any]) -> bool:
    """Return whether `name` is a model name whose modules come neither from timm nor from the user."""
    return isinstance(name, str) and all(map(_is_builtin_name, _get_model_names(name, options)))


def has_user_code(name: str | None, options: dict[str, Any]) -> bool:
    """Return whether the model or its backbone is a user's module (`name=None`) or registered model."""
    if name is None:
        return True
    return not all(_is_timm_name(part) or _is_builtin_name(part) for part in _get_model_names(name, options))


def _has_user_conversion(config: ModelConfig) -> bool:
    return config.conversion is not None and not is_builtin_conversion(config.conversion.kind)


def _remove_pretrained(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "pretrained"}


def build_model_and_config(
    model: str | nn.Module,
    class_count: int,
    in_shape: tuple[int, ...],
    convert: str | None,
    options: dict[str, Any],
    log_conversion: bool = True,
) -> tuple[nn.Module, ModelConfig]:
    """Build and convert a model. `options` holds those of the model and those of the conversion."""
    name = model.lower() if isinstance(model, str) else None
    model_options, conversion_options = (
        {key: options[key] for key in keys if key in options} for keys in get_option_names(name, convert)
    )
    if isinstance(model, str):
        model = create_model(model, class_count, in_shape, **model_options)
    conversion = None
    if convert:
        result = convert_layers(model, convert, **conversion_options)
        if log_conversion:
            result.log_layers()
        model = result.model
        layer_options = {key: value for key, value in conversion_options.items() if key not in _LAYER_FILTERS}
        conversion = ConversionConfig(
            kind=convert.lower(), options=layer_options, layers=list(result.converted)
        )
    return model, ModelConfig(name=name, in_shape=in_shape, options=model_options, conversion=conversion)


def build_meta_model(
    name: str, class_count: int, in_shape: tuple[int, ...], convert: str | None, options: dict[str, Any]
) -> nn.Module | None:
    """Return the model on the meta device, to be measured before it takes memory, or None if that fails."""
    # Some constructors need tensor values. The real build reports any other error.
    with suppress(Exception), torch.device("meta"):
        options = _remove_pretrained(options)
        return build_model_and_config(name, class_count, in_shape, convert, options, log_conversion=False)[0]
    return None


def build_model_from_config(config: ModelConfig, class_count: int, module: nn.Module | None) -> nn.Module:
    """Build a model to load stored weights into, without downloads or a change of the random state."""
    options = _remove_pretrained(config.options)
    # Third-party models may have buffers that are not in the state dict, so they cannot be built on meta.
    device = "meta" if is_builtin_model(config.name, options) and not _has_user_conversion(config) else "cpu"
    with torch.device(device), torch.random.fork_rng(devices=[]):
        if config.name is not None:
            if module is not None:
                raise UsageError(f"the run builds its own {config.name}: leave model= out")
            _check_registered(config.name, options)
            module = build_model(config.name, max(1, class_count), config.in_shape, options)
        elif module is None:
            raise UsageError(
                "the run was trained on your own module and stores no code: in Python, pass one as model="
            )
        if conversion := config.conversion:
            layers = map(glob.escape, conversion.layers)
            result = convert_layers(module, conversion.kind, layers, check_reads=False, **conversion.options)
            module = result.model
    return module


def _check_registered(model_name: str, options: dict[str, Any]) -> None:
    for name in _get_model_names(model_name, options):
        try:
            find_model(name)
        except UsageError as error:
            if _is_timm_name(name):
                raise
            raise UsageError(
                f"the run needs the model {name!r}, which is not registered: call "
                f"fc.register_model({name!r}, build) first, or pass --import MODULE on the command line"
            ) from error


def set_memory_format(
    model: nn.Module, config: ModelConfig, memory_format: torch.memory_format = torch.channels_last
) -> nn.Module:
    """Convert a 2-D model in place. A user's model is skipped, since `view` fails on channels-last input."""
    is_supported = len(config.in_shape) == 3 and not has_user_code(config.name, config.options)
    is_supported &= not _has_user_conversion(config)
    if is_supported and not any(map(is_unsafe_in_channels_last, model.modules())):
        model.to(memory_format=memory_format)
    return model
