"""timm's image classifiers, as `timm/NAME`."""

import math
from functools import partial

import torch
from torch import nn

from frugalconv.errors import UsageError, suggest_close_match
from frugalconv.introspection import collect_tensors, copy_for_inference, wrap_forward_errors
from frugalconv.models.options import check_choice, get_image_channels
from frugalconv.models.spec import ModelSpec

TIMM_PREFIX = "timm/"
_MAX_CHECKED_VALUES = 2**22  # `profile` takes shapes that are too large to run.


def get_timm_spec(name: str) -> ModelSpec:
    import timm

    # Accept architecture names only: hf-hub: and local-dir: names would let a stored run read URLs and files.
    if not timm.is_model(name):
        raise UsageError(f"timm has no model named {name!r}.{suggest_close_match(name, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise UsageError(f"timm has no weights named {name!r}; it has {tags}") from error
    build = partial(_build_timm_model, name, config.fixed_input_size)
    return ModelSpec(build, config.input_size, "cifar", package="timm")


def _build_timm_model(
    name: str, fixed_size: bool, num_classes: int, in_shape: tuple[int, ...], *, pretrained: bool = False
) -> nn.Module:
    import timm

    check_choice("pretrained", pretrained, (True, False))
    options = {"in_chans": get_image_channels(in_shape)} | ({"img_size": in_shape[1:]} if fixed_size else {})
    try:
        return timm.create_model(name, pretrained, num_classes=num_classes, **options)  # type: ignore[arg-type]
    except Exception as error:  # timm, the hub and its HTTP client raise unrelated exception types.
        action = "fetch the weights of" if pretrained else "build"
        raise UsageError(
            f"could not {action} {TIMM_PREFIX}{name}: {' '.join(str(error).split())[:200]}"
        ) from error


@torch.no_grad()
def check_input_size(model: nn.Module, in_shape: tuple[int, ...], default_shape: tuple[int, ...]) -> None:
    """Raise `UsageError` if `model` fails on `in_shape`, or its strides skip the last rows or columns."""
    parameter = next(model.parameters())
    if parameter.is_meta or in_shape[1:] == default_shape[1:] or math.prod(in_shape) > _MAX_CHECKED_VALUES:
        return
    # NaN reaches the output from every pixel that is read, whatever the weights are.
    input = parameter.new_full((2, *in_shape), 0.5)
    input[0, :, -1, -1] = input[1, :, 0, 0] = torch.nan
    _, height, width = default_shape
    hint = f": choose another size or in_shape, such as its default, size={height}x{width}"
    model_copy = copy_for_inference(model, share_parameters=True)
    with wrap_forward_errors(model_copy, (input,), hint):
        reads_last, reads_first = collect_tensors(model_copy(input))[0].isnan().flatten(1).any(1)
    if reads_first and not reads_last:
        raise UsageError(
            f"the model's patches or strides leave the last rows or columns of {in_shape[1]}x{in_shape[2]} "
            f"input unused{hint}"
        )


def get_pretraining_geometry(name: str) -> tuple[tuple[int, ...], float | None, str]:
    """Return the image size, center-crop fraction and interpolation that pretrained weights expect."""
    import timm

    config = timm.get_pretrained_cfg(name.lower().removeprefix(TIMM_PREFIX)) or timm.models.PretrainedCfg()
    crop_fraction = min(config.crop_pct, 1.0) if config.crop_mode == "center" else None
    return (
        config.input_size[1:],
        crop_fraction,
        "bilinear" if config.interpolation == "bilinear" else "bicubic",
    )


def get_pretraining_statistics(model: nn.Module, channels: int) -> tuple[list[float], list[float]]:
    """Return the mean and std that pretrained weights expect, averaged over RGB for other channel counts."""
    mean, std = (list(model.pretrained_cfg[key]) for key in ("mean", "std"))  # type: ignore[index]
    if len(mean) != channels:
        mean, std = ([sum(values) / len(values)] * channels for values in (mean, std))
    return mean, std
