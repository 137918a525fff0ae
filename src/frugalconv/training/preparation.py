"""From `TrainArguments` to the data, the model and the `RunConfig`. No run file is written here."""

import importlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from frugalconv.data import (
    DataSchema,
    DatasetSplits,
    InputSpec,
    Preprocessing,
    Split,
    assign_unsplit_to_train,
    build_dataset_splits,
    compute_value_range,
    infer_input_spec,
    load_manifest,
    read_split,
    resolve_source,
)
from frugalconv.data.identity import FileHashCache
from frugalconv.errors import UsageError
from frugalconv.models import find_model
from frugalconv.models.from_timm import get_pretraining_geometry, get_pretraining_statistics
from frugalconv.runs.config import (
    UNVERIFIABLE_DIGEST,
    DataConfig,
    ModelConfig,
    PreprocessingConfig,
    RunConfig,
    TaskName,
)
from frugalconv.runs.directory import SampleRecord
from frugalconv.runs.model_building import build_meta_model, build_model_and_config, has_user_code
from frugalconv.runs.options import RunOptions
from frugalconv.runs.recipe import Recipe, load_recipe
from frugalconv.tasks import TASK_REGISTRY, create_task
from frugalconv.training import front_end, preflight
from frugalconv.training.arguments import ModelFactory, TrainArguments
from frugalconv.training.batch_loader import split_into_batches
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.losses import build_loss_config, check_loss_settings
from frugalconv.training.random_state import seed_generators
from frugalconv.training.recipe_defaults import adapt_recipe, log_augmentation
from frugalconv.training.resuming import StoredRun, find_stored_runs, restore_stored_order
from frugalconv.training.splitting import create_splits
from frugalconv.training.sync_batch_norm import check_synchronizable

_MIN_STEPS_PER_EPOCH, _SUGGESTED_BATCH_SIZE = 8, 8
_RECORDED_LIBRARIES = ("frugalconv", "torch", "numba", "numpy")

_logger = logging.getLogger("frugalconv")


@dataclass(frozen=True)
class PreparedData:
    dataset: DatasetSplits
    recipe: Recipe  # Its defaults depend on the data's dimensions.
    input_spec: InputSpec
    config: DataConfig
    sample_record: SampleRecord | None
    legacy_config: RunConfig | None  # That of the run of formats 1 to 3 whose reading was applied.

    @cached_property
    def splits(self) -> dict[str, Split]:
        """The decoded samples. Decoding is deferred, so that the model's memory check precedes it."""
        dataset, recipe = self.dataset, self.recipe
        return {
            name: read_split(dataset, name, self.input_spec, dataset.labels, recipe.scale, bool(recipe.size))
            for name in dataset.splits
        }


class TrainingSetup(NamedTuple):
    data: PreparedData
    model: nn.Module
    config: RunConfig


def prepare_training(
    arguments: TrainArguments, options: RunOptions, context: DistributedContext
) -> TrainingSetup:
    """Prepare a run by today's defaults, or by the stored reading of the older run that it resumes."""
    stored_runs = context.run_on_rank_zero(partial(find_stored_runs, arguments, options))
    candidates = [run for run in stored_runs if run.is_candidate]

    def build_setup(legacy_config: RunConfig | None) -> TrainingSetup:
        data = prepare_data(arguments, context, legacy_config, stored_runs, options.file_hash_cache)
        model, model_config = prepare_model(arguments, data, context)
        return TrainingSetup(
            data, model, build_run_config(arguments, data, model, model_config, context.device)
        )

    if candidates and candidates[0].is_legacy and options.output_directory is not None:
        return build_setup(candidates[0].config)
    build_current_setup = cache(partial(build_setup, None))
    for run in candidates if any(run.is_legacy for run in candidates) else []:
        with suppress(UsageError):  # If no run matches, the last call reports what today's reading rejects.
            setup = build_setup(run.config) if run.is_legacy else build_current_setup()
            if not run.config.find_differences(setup.config):
                return setup
    setup = build_current_setup()
    if setup.config.data.tensor_digest == UNVERIFIABLE_DIGEST and options.output_directory is None:
        for run in candidates:
            if run.config.data == setup.config.data:
                raise UsageError(
                    "resume=True cannot verify the Dataset, whose samples differ between seeded reads: pass "
                    f"out={str(run.directory.path)!r} if that run has the same data, or resume=False"
                )
    return setup


def prepare_data(
    arguments: TrainArguments,
    context: DistributedContext,
    legacy_config: RunConfig | None = None,
    stored_runs: Sequence[StoredRun] = (),
    file_hash_cache: FileHashCache | None = None,
) -> PreparedData:
    """List the samples, resolve the recipe, create the missing splits and choose the input format.

    Args:
        arguments: Those of `fc.train`.
        context: This process's rank.
        legacy_config: The config of a run of formats 1 to 3, to resume. Its schema, input format and
            preprocessing apply, and no default is adapted to the data.
        stored_runs: Runs whose order of files is restored, if the files were renamed.
        file_hash_cache: The hashes of the files that this command has read.
    """
    schema = arguments.data_schema
    if legacy_config:
        if schema != DataSchema() or arguments.folds:
            keys = [*schema.model_dump(exclude_defaults=True), "folds"]
            raise UsageError(f"the run was started without {keys[0]}: omit it to resume, or start a new run")
        schema = legacy_config.data_schema
        _logger.info("reading the data as the stored run did, with the splits and defaults of its release")
    with context.local_rank_zero_first():  # It downloads the data for the other ranks of its machine.
        manifest = assign_unsplit_to_train(
            load_manifest(arguments.data, arguments.task, arguments.test_data, schema)
        )
    recipe, dims = _load_recipe(arguments, manifest.dims), manifest.dims
    if legacy_config:
        settings = {**manifest.settings, "full_scale": legacy_config.preprocessing.full_scale}
        manifest = replace(manifest, schema=schema, settings=settings)
    elif manifest.kind == "audio":
        dims = front_end.choose_input_dims(arguments, recipe)
        recipe = _load_recipe(arguments, dims)

    source = resolve_source(arguments.data)
    dataset = build_dataset_splits(source, arguments.task, manifest, recipe.ignore_label, file_hash_cache)
    if not legacy_config:
        dataset = restore_stored_order(dataset, stored_runs, context)
    dataset, config, sample_record = create_splits(dataset, arguments, recipe.validation_share)
    if legacy_config:
        recipe, input_spec = _restore_legacy_input(arguments, recipe, dims, legacy_config)
    else:
        recipe, input_spec = _choose_input(arguments, recipe, dataset, dims)
        recipe = adapt_recipe(recipe, arguments, source, input_spec)
    recipe.validate_for_task(arguments.task, input_spec.in_shape, arguments.recipe_overrides)
    log_augmentation(recipe)
    return PreparedData(dataset, recipe, input_spec, config, sample_record, legacy_config)


def _choose_input(
    arguments: TrainArguments, recipe: Recipe, dataset: DatasetSplits, dims: int
) -> tuple[Recipe, InputSpec]:
    if dataset.kind == "audio":
        return front_end.resolve_audio_input(arguments, recipe, dataset, dims)
    front_end.check_no_audio_settings(recipe, dataset)
    recipe, resampling = _apply_pretraining_geometry(recipe, arguments, dims)
    input_spec = infer_input_spec(dataset, recipe.size, recipe.sample_rate, recipe.patch)
    return recipe, input_spec._replace(**resampling)


def _restore_legacy_input(
    arguments: TrainArguments, recipe: Recipe, dims: int, stored: RunConfig
) -> tuple[Recipe, InputSpec]:
    if recipe.front_end == "log_mel" or recipe.mel_bands or recipe.mel_hop_ms:
        raise UsageError("the run was started without a log-mel front end: omit its settings to resume")
    if stored.recipe.size is not None:  # Format 2 did not take the size from the initial weights.
        recipe, _ = _apply_pretraining_geometry(recipe, arguments, dims)
    return recipe, create_task(stored).input_spec


def prepare_model(
    arguments: TrainArguments, data: PreparedData, context: DistributedContext
) -> tuple[nn.Module, ModelConfig]:
    """Build the seeded model, check that it runs and fits in memory, and load any `init` weights."""
    name, options, recipe = arguments.model_name, arguments.model_options, data.recipe
    if data.legacy_config and "padding" in (stored_options := data.legacy_config.model.options):
        options = options | {"padding": options.get("padding", stored_options["padding"])}  # See format 2.
    class_count, in_shape = max(1, len(data.dataset.classes)), data.input_spec.in_shape
    is_user_model = has_user_code(name, options)
    check_memory = partial(
        preflight.check_step_memory,
        recipe=recipe,
        context=context,
        sample_count=data.config.sample_counts["train"],
    )
    probe = None
    if name and not is_user_model:
        meta_model = build_meta_model(name, class_count, in_shape, arguments.convert, options)
        if meta_model is not None:
            probe = preflight.check_meta_model(meta_model, in_shape, check_memory)

    seed_generators(arguments.seed, context.device, *arguments.module_devices)
    source = arguments.model
    if isinstance(source, ModelFactory):
        source = source.build(class_count, in_shape)
    model, config = build_model_and_config(source, class_count, in_shape, arguments.convert, options)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("the module has no parameters to train")
    if probe is None:
        probe = preflight.run_probe_forward(model, in_shape)
        check_memory(model, probe.activation_bytes)
    if is_user_model:
        output_size = () if arguments.task == "classify" else in_shape[1:]
        preflight.check_output_shape(probe.output, (1, class_count, *output_size))
    if arguments.init:
        arguments.init.load_weights_into(model, data.dataset.labels, in_shape)
    if recipe.sync_batch_norm:
        check_synchronizable(model)

    step_count = len(split_into_batches(len(data.splits["train"].samples), recipe, model, context.world_size))
    is_batch_too_large = step_count < _MIN_STEPS_PER_EPOCH and recipe.batch_size > _SUGGESTED_BATCH_SIZE
    if is_batch_too_large and "batch_size" not in arguments.recipe_overrides:
        _logger.info(
            "an epoch is only %d step(s), which may leave the model undertrained: try --set batch_size=%d",
            step_count,
            _SUGGESTED_BATCH_SIZE,
        )
    return model, config


def build_run_config(
    arguments: TrainArguments,
    data: PreparedData,
    model: nn.Module,
    model_config: ModelConfig,
    device: torch.device,
) -> RunConfig:
    _check_options_are_storable(model_config)
    dataset, preprocessing = data.dataset, _choose_preprocessing(arguments, data, model)
    input_format = {key: value for key, value in data.input_spec._asdict().items() if key != "in_shape"}
    config = RunConfig(
        task=cast(TaskName, arguments.task),
        model=model_config,
        classes=dataset.classes,
        labels=dataset.labels,
        preprocessing=PreprocessingConfig(**input_format, **preprocessing._asdict()),
        recipe=data.recipe,
        data=data.config,
        init=str(arguments.init.path) if arguments.init else None,
        seed=arguments.seed,
        max_steps=arguments.max_steps,
        sample_range=None
        if dataset.full_scale is None
        else compute_value_range(data.splits["train"].samples),
        data_schema=dataset.schema,
        # Not from distribution metadata, which a checkout on PYTHONPATH lacks.
        versions={name: str(importlib.import_module(name).__version__) for name in _RECORDED_LIBRARIES},
    )
    if arguments.loss_fn is None:
        return config
    check_loss_settings(data.recipe, arguments.recipe_overrides)
    loss_config = build_loss_config(arguments.loss_fn, create_task(config), model, device)
    return config.model_copy(update={"loss_fn": loss_config})


def get_run_name(arguments: TrainArguments, config: RunConfig) -> str:
    """Return the default name of the run directory: MODEL-DATA."""
    model_name = arguments.model_name or type(arguments.model).__name__
    if isinstance(arguments.model, ModelFactory):
        model_name = arguments.model.label
    return f"{model_name.lower().replace('/', '-')}-{Path(config.data.source).stem}"


def _load_recipe(arguments: TrainArguments, dims: int) -> Recipe:
    name = arguments.recipe or _get_default_recipe(arguments).format(dims=dims)
    return load_recipe(name, **arguments.recipe_overrides)


def _get_default_recipe(arguments: TrainArguments) -> str:
    if arguments.model_name is None:
        return TASK_REGISTRY[arguments.task].default_recipe
    if arguments.pretrained and arguments.task == "classify":
        return "fine_tune"
    return find_model(arguments.model_name).recipe


def _apply_pretraining_geometry(
    recipe: Recipe, arguments: TrainArguments, dims: int
) -> tuple[Recipe, dict[str, Any]]:
    """Return `recipe` with the size that the initial weights expect, and their crop and interpolation."""
    has_explicit_size = recipe.size is not None or "size" in arguments.recipe_overrides
    if arguments.task != "classify" or dims != 2 or has_explicit_size:
        return recipe, {}
    if arguments.model_name and arguments.uses_timm_weights:
        size, crop_fraction, interpolation = get_pretraining_geometry(arguments.model_name)
    elif arguments.init:
        stored = arguments.init.config.preprocessing
        size = arguments.init.config.model.in_shape[1:]
        crop_fraction, interpolation = stored.crop_fraction, stored.interpolation
        if (crop_fraction, interpolation) == (None, "bilinear"):
            return recipe, {}
    else:
        return recipe, {}
    crop = f", center-cropped to {crop_fraction:.1%}" if crop_fraction else ""
    _logger.info(
        "as the weights expect, images become %dx%d, %s%s (setting: size)", *size, interpolation, crop
    )
    resampling = {"crop_fraction": crop_fraction, "interpolation": interpolation}
    return recipe.model_copy(update={"size": tuple(size)}), resampling


def _choose_preprocessing(arguments: TrainArguments, data: PreparedData, model: nn.Module) -> Preprocessing:
    """Pretrained and `init` weights keep the normalization statistics that they were trained with."""
    # A Dataset's statistics are computed again: they are all that identifies its inputs in such a run.
    if data.legacy_config and data.dataset.kind != "tensors":
        return create_task(data.legacy_config).preprocessing
    full_scale, channel_count = data.input_spec.full_scale, data.input_spec.in_shape[0]
    rescaling = Preprocessing(full_scale if data.recipe.rescale else 1.0)
    if not data.recipe.standardize:
        return rescaling
    if data.input_spec.log_mel and not (arguments.init and arguments.init.config.preprocessing.log_mel):
        return rescaling.fit_statistics(data.splits["train"].samples)  # Those of pixels do not apply.
    if arguments.uses_timm_weights:
        classifier = getattr(model, "backbone", model)
        return Preprocessing(full_scale, *get_pretraining_statistics(classifier, channel_count))
    if arguments.init and (stored := arguments.init.config.preprocessing).mean:
        return Preprocessing(full_scale * stored.divisor / stored.full_scale, stored.mean, stored.std)
    return rescaling.fit_statistics(data.splits["train"].samples)


def _check_options_are_storable(config: ModelConfig) -> None:
    options = config.options | (config.conversion.options if config.conversion else {})
    for key, value in options.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UsageError(
                f"{key}={value!r} cannot be stored in config.json: use a number, string, list or dict"
            ) from None
