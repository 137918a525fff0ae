"""Chooses the front end of a run on audio files, and adapts the recipe and the input to it."""

import logging
import math
from dataclasses import fields

from frugalconv.data import DATASET_REGISTRY, Augmentation, DatasetSplits, InputSpec, infer_input_spec
from frugalconv.data.transforms.log_mel import DEFAULT_BAND_COUNT, DEFAULT_HOP_MS, LogMelSpec
from frugalconv.errors import UsageError
from frugalconv.models import create_model, find_model
from frugalconv.models.from_timm import TIMM_PREFIX
from frugalconv.runs.model_building import build_meta_model, has_user_code
from frugalconv.runs.recipe import Recipe, is_waveform_recipe
from frugalconv.training.arguments import TrainArguments

_MEL_KEYS = ("mel_bands", "mel_hop_ms")
_MAX_MODEL_STRIDE = 32  # Image classifiers downsample by up to 32.

_logger = logging.getLogger("frugalconv")


def choose_input_dims(arguments: TrainArguments, recipe: Recipe) -> int:
    """Return 2 if the model gets audio as a spectrogram image (1, bands, frames), and otherwise 1."""
    if not _uses_log_mel(arguments, recipe):
        return 1
    if arguments.init:
        return len(arguments.init.config.model.in_shape) - 1
    name, options = arguments.model_name, arguments.model_options
    if name is None:
        return 1
    # A LeNet's 1-D kernel of 80 is longer than most spectrograms, and DS-CNN is designed for the image.
    if _is_lenet(name) or name.lower() == "ds_cnn":
        return 2
    if has_user_code(name, options):
        return min(2, len(find_model(name).in_shape) - 1)
    return 2 if build_meta_model(name, 2, (DEFAULT_BAND_COUNT, 128), None, {}) is None else 1


def resolve_audio_input(
    arguments: TrainArguments, recipe: Recipe, dataset: DatasetSplits, dims: int
) -> tuple[Recipe, InputSpec]:
    """Return the recipe and the `InputSpec` for audio files. `dims` is from `choose_input_dims`."""
    stored = arguments.init.config.preprocessing if arguments.init else None
    sample_rate = recipe.sample_rate or (stored.sample_rate if stored else None)
    if not _uses_log_mel(arguments, recipe):
        for key in _MEL_KEYS:
            if value := getattr(recipe, key):
                raise UsageError(f"{key}={value} needs front_end='log_mel', but the front end is 'waveform'")
        return recipe, infer_input_spec(dataset, recipe.size, sample_rate, recipe.patch)

    size = recipe.size
    if stored and stored.log_mel and stored.sample_rate and sample_rate:
        size = size or max(1, round(stored.log_mel.clip_length * sample_rate / stored.sample_rate))
    input_spec = infer_input_spec(dataset, size, sample_rate, recipe.patch)
    log_mel = _choose_log_mel(arguments, recipe, input_spec, may_pad=size is None)
    in_shape = (*[1] * (dims - 1), log_mel.band_count, log_mel.frame_count)
    _logger.info(
        "log-mel front end: %d samples become %d bands x %d frames, as %s (settings: front_end, %s)",
        log_mel.clip_length,
        *in_shape[-2:],
        "a 1-channel image" if dims == 2 else "channels x time",
        ", ".join(_MEL_KEYS),
    )
    return _adapt_recipe(recipe, arguments), input_spec._replace(in_shape=in_shape, log_mel=log_mel)


def check_no_audio_settings(recipe: Recipe, dataset: DatasetSplits) -> None:
    for key in ("front_end", *_MEL_KEYS):
        if value := getattr(recipe, key):
            raise UsageError(f"{key}={value!r} is for audio files, but {dataset.source} has {dataset.kind}")


def _choose_log_mel(
    arguments: TrainArguments, recipe: Recipe, input_spec: InputSpec, may_pad: bool
) -> LogMelSpec:
    """With `may_pad`, the clip is lengthened to a number of frames that the model accepts."""
    sample_rate, clip_length = input_spec.sample_rate, input_spec.clip_length
    assert sample_rate is not None
    band_count, hop_ms = DEFAULT_BAND_COUNT, float(DEFAULT_HOP_MS)
    stored = arguments.init.config.preprocessing if arguments.init else None
    if stored and stored.sample_rate and stored.log_mel:
        band_count, hop_ms = stored.log_mel.band_count, 1000 * stored.log_mel.hop_length / stored.sample_rate
    band_count = recipe.mel_bands or band_count
    hop_length = max(1, round((recipe.mel_hop_ms or hop_ms) * sample_rate / 1000))
    if may_pad:
        frame_count, name = max(1 + clip_length // hop_length, _MAX_MODEL_STRIDE), arguments.model_name
        if name and name.lower().startswith(TIMM_PREFIX):
            frame_count += -frame_count % _MAX_MODEL_STRIDE
            has_mel_settings = recipe.mel_bands or recipe.mel_hop_ms
            if not has_mel_settings and not _accepts_shape(name, (1, band_count, frame_count)):
                band_count, frame_count = find_model(name).in_shape[1:]
                hop_length = math.ceil(clip_length / (frame_count - 1))
        clip_length = max(clip_length, (frame_count - 1) * hop_length)
    return LogMelSpec.create(sample_rate, clip_length, band_count, hop_length)


def _accepts_shape(model_name: str, in_shape: tuple[int, ...]) -> bool:
    try:
        create_model(model_name, 2, in_shape)
    except UsageError:
        return False
    return True


def _uses_log_mel(arguments: TrainArguments, recipe: Recipe) -> bool:
    if init := arguments.init:
        stored_front_end = "log_mel" if init.config.preprocessing.log_mel else "waveform"
        is_audio_run = init.config.preprocessing.sample_rate is not None
        if is_audio_run and recipe.front_end not in (None, stored_front_end):
            raise UsageError(
                f"front_end={recipe.front_end!r} cannot go with init={str(init.path)!r}, which was trained "
                f"with front_end={stored_front_end!r}"
            )
        if is_audio_run:
            return stored_front_end == "log_mel"
        if recipe.front_end is None:  # Weights for images suit a spectrogram; those for series, a waveform.
            return len(init.config.model.in_shape) == 3
    if recipe.front_end:
        return recipe.front_end == "log_mel"
    if any(getattr(recipe, key) for key in _MEL_KEYS):
        return True
    name = arguments.model_name
    if name is None or has_user_code(name, arguments.model_options):
        return False  # User code may depend on the shape (1, samples).
    if arguments.recipe and is_waveform_recipe(arguments.recipe):
        return False
    return not (_is_lenet(name) and isinstance(arguments.data, str) and arguments.data in DATASET_REGISTRY)


def _is_lenet(model_name: str) -> bool:
    return find_model(model_name).recipe == "lenet_{dims}d"


def _adapt_recipe(recipe: Recipe, arguments: TrainArguments) -> Recipe:
    """Standardize, and disable the augmentations for photographs. Explicit overrides are kept."""
    overrides = arguments.recipe_overrides
    for key in ("auto_augment", "photometric"):
        if overrides.get(key):
            raise UsageError(f"{key}=true is for pixel values, so it cannot go with front_end='log_mel'")
    disabled = {
        field.name: field.default
        for field in fields(Augmentation)
        if field.name not in ("crop_padding", *overrides) and getattr(recipe, field.name) != field.default
    }
    if disabled:
        _logger.info("the recipe's image augmentations are disabled for audio: %s", ", ".join(disabled))
    return recipe.model_copy(update=disabled | {"standardize": overrides.get("standardize", True)})
