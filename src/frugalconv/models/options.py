"""Validation and scaling of the options that several model families have."""

from collections.abc import Collection

from frugalconv.errors import UsageError


def check_width(width: float, max_width: int = 16) -> None:
    if isinstance(width, bool) or not isinstance(width, (int, float)) or not 0 < width <= max_width:
        raise UsageError(f"width must be a multiplier above 0 and at most {max_width}, got {width!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_kernel_size(kernel_size: int) -> None:
    if type(kernel_size) is not int or not 1 <= kernel_size <= 255:
        raise UsageError(f"kernel_size must be an integer from 1 to 255, got {kernel_size!r}")


def resolve_dropout(dropout: float | None, default: float) -> float:
    if dropout is not None and not (type(dropout) in (int, float) and 0 <= dropout < 1):
        raise UsageError(f"dropout must be a number from 0 to below 1, got {dropout!r}")
    return default if dropout is None else dropout


def get_image_channels(in_shape: tuple[int, ...]) -> int:
    if len(in_shape) != 3:
        raise UsageError(
            f"this model takes images, with in_shape (C, H, W), got {in_shape}; for 1-D and 3-D, use "
            "tinycnn, resnet8 or a LeNet"
        )
    return in_shape[0]


def scale_channels(channels: int, width: float, multiple: int = 1) -> int:
    """Return `channels * width`, rounded to the nearest positive multiple of `multiple`."""
    return max(1, round(channels * width / multiple)) * multiple
