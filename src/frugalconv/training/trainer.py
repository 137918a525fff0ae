"""`Trainer`: the training loop, from the run down to one optimizer step."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from frugalconv.data import Array
from frugalconv.errors import DivergenceError
from frugalconv.runs.checkpoint import TrainerState, get_best_epoch, load_checkpoint
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import RunDirectory
from frugalconv.runs.model_building import is_builtin_model, set_memory_format
from frugalconv.runs.options import RunOptions
from frugalconv.tasks import Task
from frugalconv.tasks.base import EvaluationOutputs
from frugalconv.training.arguments import TrainArguments
from frugalconv.training.batch_loader import BatchLoader, StagedBatch, split_into_batches
from frugalconv.training.callbacks import Callback, is_builtin_callback
from frugalconv.training.capturability import is_capturable
from frugalconv.training.checkpointer import Checkpointer
from frugalconv.training.cuda_graphs import GraphRunner, reset_gradient_accumulators
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.divergence import DivergenceMonitor, check_finite
from frugalconv.training.evaluator import Evaluator, evaluate_split
from frugalconv.training.losses import TrainingLoss
from frugalconv.training.memory_budget import MemoryBudget
from frugalconv.training.optimizer import (
    build_gradient_transforms,
    build_optimizer,
    get_learning_rate,
    initialize_sgd_momentum,
    load_optimizer_state,
)
from frugalconv.training.preparation import PreparedData
from frugalconv.training.progress import ProgressReporter
from frugalconv.training.random_state import derive_seed, seed_generators
from frugalconv.training.results import write_results
from frugalconv.training.sync_batch_norm import synchronize_batch_norms

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_STEPS_TO_AUTOTUNE = 1000
_STEPS_BETWEEN_CHECKS = 50

_logger = logging.getLogger("frugalconv")


class Trainer:
    """Trains one run. `Callback` documents the public attributes."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        data: PreparedData,
        config: RunConfig,
        loss: TrainingLoss,
        callbacks: list[Callback],
        arguments: TrainArguments,
        options: RunOptions,
        context: DistributedContext,
    ) -> None:
        recipe, device = config.recipe, context.device
        self.model = set_memory_format(model.to(device), config.model)
        self.config, self.rank = config, context.rank
        self.history: list[dict[str, float]] = []
        self.should_stop = False
        self._task, self._data, self._recipe, self._context = task, data, recipe, context
        self._compute_loss, self._callbacks, self._arguments = loss, callbacks, arguments
        self._user_callbacks = [callback for callback in callbacks if not is_builtin_callback(callback)]
        self._state = TrainerState()

        self._sample_count = len(data.splits["train"].samples)
        self._batches = split_into_batches(self._sample_count, recipe, model, context.world_size)
        step_count = recipe.epochs * len(self._batches)
        self._step_count = min(step_count, config.max_steps or step_count)
        self._epoch_count = math.ceil(self._step_count / len(self._batches))
        self._shard_count = context.world_size * recipe.micro_batches
        self._progress = ProgressReporter(
            self._epoch_count, options.progress and context.rank == 0, options.progress_title
        )

        # A graph would skip the Python code of a user's loss, and ignore a callback's changes to the model.
        has_user_hooks = arguments.loss_fn is not None or bool(self._user_callbacks)
        use_graphs = self._shard_count == 1 and not has_user_hooks and is_capturable(model)
        self._budget = MemoryBudget(device)
        self._runner = GraphRunner(self._budget, enabled=use_graphs)
        model.zero_grad()
        if self._runner.enabled:
            reset_gradient_accumulators(model)
        self._wrapped_model: Any = self._wrap_in_ddp() if context.world_size > 1 else model

        self.optimizer = build_optimizer(recipe, model)
        self._gradient_transforms = build_gradient_transforms(model, recipe)
        self._autocast_dtype = _AUTOCAST_DTYPES.get(recipe.precision)
        self._scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
        # A graph replays fixed addresses, so the sums and the learning rate are modified in place.
        self._metric_sums = {"loss": torch.zeros((), device=device)}
        self._learning_rate: Tensor | float = 0.0
        if device.type == "cuda":
            self._learning_rate = torch.zeros((), dtype=torch.float32, device=device)
        self._step_losses: list[tuple[Tensor, int]] = []  # With sample counts, for `on_step_end`.

    def _wrap_in_ddp(self) -> nn.Module:
        device, model_config = self._context.device, self.config.model
        # A callback may freeze parameters, and a user's loss or another library's model may not use all.
        uses_all_parameters = is_builtin_model(model_config.name, model_config.options) and not (
            self._user_callbacks or self._arguments.loss_fn is not None
        )
        with ExitStack() as stack:
            # DDP synchronizes only the parameters that are trainable now, and a callback may unfreeze others.
            for parameter in self.model.parameters():
                if self._user_callbacks and parameter.is_floating_point() and not parameter.requires_grad:
                    parameter.requires_grad_(True)
                    stack.callback(parameter.requires_grad_, False)
            return DistributedDataParallel(
                self.model,
                device_ids=[device.index] if device.type == "cuda" else None,
                find_unused_parameters=not uses_all_parameters,
            )

    def fit(self, run_directory: RunDirectory) -> None:
        """Train from the directory's checkpoint, if any; then test the best weights and write the results."""
        self.run_path = run_directory.path
        self._restore_state(self._context.run_on_rank_zero(partial(load_checkpoint, run_directory)))
        checkpointer = Checkpointer(run_directory, self._context, self._data.sample_record)
        try:
            try:
                self._train_epochs(checkpointer)
                self._context.run_on_rank_zero(checkpointer.save_pending_state)
            finally:
                checkpointer.save_pending_state()  # Not a collective call: the other ranks may have exited.
            self._test_and_write_results(run_directory)
        except DivergenceError as error:
            if not self._state.history:
                raise
            raise DivergenceError(
                f"{error}. The last good checkpoint is kept: --init {self.run_path} starts from it"
            ) from None
        except KeyboardInterrupt:
            _logger.warning("stopped: the same command continues %s (train needs --resume)", self.run_path)
            raise

    def _train_epochs(self, checkpointer: Checkpointer) -> None:
        splits, context = self._data.splits, self._context
        loader_options: dict[str, Any] = {
            # Copying a split to the device reads all of it, which pays off only over several epochs.
            "cache_samples": self._epoch_count - len(self.history) > 1,
            "num_workers": self._arguments.num_workers,
        }
        with ExitStack() as stack:
            stack.callback(self._runner.close)
            loader = BatchLoader(self._task, splits["train"], self._budget, augment=True, **loader_options)
            validator = None
            if "val" in splits:
                validator = Evaluator(
                    context,
                    self._task,
                    self.model,
                    splits["val"],
                    self._budget,
                    allow_graphs=not self._user_callbacks,
                    **loader_options,
                )
                stack.callback(validator.close)
            stack.enter_context(self._progress)
            for callback in self._callbacks:
                callback.on_train_begin(self)
                stack.callback(callback.on_train_end, self)
            self._synchronize_stop_request()
            # A run needs at least one epoch, to have weights and a history to store.
            while len(self.history) < self._epoch_count and not (self.history and self.should_stop):
                row = self._train_epoch(loader)
                if validator:
                    metrics = self._task.compute_metrics(validator.compute_outputs(), primary_only=True)
                    row |= {f"val_{name}": metrics[name] for name in ("loss", self._task.primary_metric)}
                self._finish_epoch(row, checkpointer)

    def _finish_epoch(self, row: dict[str, float], checkpointer: Checkpointer) -> None:
        self.history.append(row)
        self._progress.report_epoch(row)
        try:
            for callback in self._callbacks:
                callback.on_epoch_end(self, dict(row))
            self._synchronize_stop_request()
        finally:  # The epoch is complete, so it is saved even if a callback raises an exception.
            self._state = self._copy_state_to_host()
            checkpointer.update_state(self._state)
        self._context.run_on_rank_zero(checkpointer.save_if_due)
        if self.should_stop and len(self.history) < self._epoch_count:
            _logger.info("stopped early, after epoch %d of %d", len(self.history), self._epoch_count)

    def _synchronize_stop_request(self) -> None:
        if self._callbacks:
            self.should_stop = any(self._context.all_gather_object(bool(self.should_stop)))

    def _train_epoch(self, loader: BatchLoader) -> dict[str, float]:
        """Train the next epoch, and return its row of the history without the validation metrics."""
        context, epoch, steps_per_epoch = self._context, len(self.history), len(self._batches)
        first_step = epoch * steps_per_epoch
        batches = self._batches[: self._step_count - first_step]
        seed = derive_seed(self.config.seed, epoch)
        seed_generators(seed, context.device)
        order = torch.randperm(self._sample_count).numpy()
        if context.world_size > 1:  # The ranks have the same order, but different augmentation and dropout.
            seed = derive_seed(self.config.seed, epoch, 1 + context.rank)
            seed_generators(seed, context.device)
        rates = [
            get_learning_rate(self._recipe, epoch, step, steps_per_epoch) for step in range(len(batches))
        ]

        start_time = time.perf_counter()
        self._wrapped_model.train()
        for callback in self._callbacks:
            callback.on_epoch_begin(self, epoch + 1)
        syncs_batch_norm = self._recipe.sync_batch_norm and context.world_size > 1
        with (
            _autotune_convolutions(self._step_count),
            synchronize_batch_norms(self.model) if syncs_batch_norm else nullcontext(),
        ):
            means = self._train_steps(loader, order, batches, rates, seed)
        check_finite(means["loss"], self.model, epoch + 1)
        row = {
            "epoch": epoch + 1,
            "steps": first_step + len(batches),
            "learning_rate": rates[-1],
            "seconds": time.perf_counter() - start_time,
        }
        if context.world_size > 1:
            # Batch-norm statistics differ between ranks after the last batch; broadcast those of rank 0.
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        return row | {f"train_{name}": mean for name, mean in means.items()}

    def _train_steps(
        self, loader: BatchLoader, order: Array, batches: list[slice], learning_rates: list[float], seed: int
    ) -> dict[str, float]:
        """Return the metrics' means over all ranks' samples. Stop early if the loss is not finite."""
        for total in self._metric_sums.values():
            total.zero_()
        epoch, sample_count, monitor = len(self.history), 0, DivergenceMonitor(self._context.world_size)
        shards = batches
        if self._shard_count > 1:
            shards = [shard for batch in batches for shard in self._split_into_shards(batch)]
        with closing(loader.stage_batches(order, shards, seed)) as staged_batches:
            steps = zip(self._progress.track_batches(batches, epoch), learning_rates, strict=True)
            for step, (batch, learning_rate) in enumerate(steps, 1):
                self._set_learning_rate(learning_rate)
                if self._shard_count == 1:
                    self._runner.run(partial(self._train_on_batch, loader), next(staged_batches))
                else:
                    self._train_on_shards(loader, batch, staged_batches)
                if self._user_callbacks:
                    self._notify_step_end(epoch * len(self._batches) + step)
                sample_count += batch.stop - batch.start
                if step % _STEPS_BETWEEN_CHECKS == 0 and monitor.has_diverged(self._metric_sums["loss"]):
                    break
        return {
            name: sum(self._context.all_gather_object(total.item())) / sample_count
            for name, total in self._metric_sums.items()
        }

    def _split_into_shards(self, batch: slice) -> list[slice]:
        """Return this rank's micro-batches of `batch`."""
        quotient, remainder = divmod(batch.stop - batch.start, self._shard_count)
        sizes = [quotient + 1] * remainder + [quotient] * (self._shard_count - remainder)
        shards = list(starmap(slice, pairwise(accumulate(sizes, initial=batch.start))))
        return shards[self._context.rank :: self._context.world_size]

    def _set_learning_rate(self, learning_rate: float) -> None:
        if isinstance(self._learning_rate, Tensor):
            self._learning_rate.fill_(learning_rate)
        else:
            self._learning_rate = learning_rate

    def _train_on_batch(self, loader: BatchLoader, staged: StagedBatch) -> dict[str, Tensor]:
        self._accumulate_gradients(*loader.prepare_batch(staged))
        self._update_weights()
        return {}

    def _train_on_shards(
        self, loader: BatchLoader, batch: slice, staged_batches: Iterator[StagedBatch]
    ) -> None:
        world_size, shards = self._context.world_size, self._split_into_shards(batch)
        for shard in shards:
            defers_sync = world_size > 1 and shard is not shards[-1]
            with self._wrapped_model.no_sync() if defers_sync else nullcontext():
                # DDP averages over ranks, whose shards may differ in size.
                loss_weight = (shard.stop - shard.start) * world_size / (batch.stop - batch.start)
                self._accumulate_gradients(*loader.prepare_batch(next(staged_batches)), loss_weight)
        self._update_weights()

    def _accumulate_gradients(self, inputs: Tensor, targets: Tensor, loss_weight: float = 1) -> None:
        dtype = self._autocast_dtype
        with torch.autocast(self._context.device.type, dtype) if dtype else nullcontext():
            output = self._wrapped_model(inputs)
            loss = self._compute_loss(output, targets)
        self._scaler.scale(loss if loss_weight == 1 else loss * loss_weight).backward()
        self._metric_sums["loss"].add_(loss.detach(), alpha=len(inputs))
        if self._user_callbacks:
            self._step_losses.append((loss.detach(), len(inputs)))
        if (correct_count := self._task.count_correct(output, targets)) is not None:
            if "accuracy" not in self._metric_sums:
                self._metric_sums["accuracy"] = torch.zeros_like(correct_count)
            self._metric_sums["accuracy"].add_(correct_count)

    def _update_weights(self) -> None:
        for group in self.optimizer.param_groups:
            factor = group.get("lr_factor")
            group["lr"] = self._learning_rate if factor is None else self._learning_rate * factor
            # Fused kernels are always capturable, but Adam needs the flag in a capture and warns otherwise.
            group["capturable"] = self._runner.is_capturing
        if self._user_callbacks:  # They may have unfrozen parameters.
            initialize_sgd_momentum(self.optimizer)
        self._scaler.unscale_(self.optimizer)
        for transform_gradients in self._gradient_transforms:
            transform_gradients()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()  # No gradient may outlive a captured step: its memory is the graph's.

    def _notify_step_end(self, step: int) -> None:
        losses, self._step_losses = self._step_losses, []
        sample_count = sum(count for _, count in losses)
        mean_loss = torch.stack([loss * (count / sample_count) for loss, count in losses]).sum()
        for callback in self._user_callbacks:
            callback.on_step_end(self, step, mean_loss)

    def _restore_state(self, state: TrainerState) -> None:
        self._state, self.history, self.should_stop = state, list(state.history), state.should_stop
        if state.history:
            self.model.load_state_dict(state.state_dict)
            self._scaler.load_state_dict(state.scaler_state)
            load_optimizer_state(self.optimizer, state.optimizer_state)

    def _copy_state_to_host(self) -> TrainerState:
        """Return copies that the next epoch does not modify, so that they can be saved later."""
        device = self._context.device
        is_cuda = device.type == "cuda"

        def copy_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: tensor.to("cpu", non_blocking=is_cuda, copy=True, memory_format=torch.contiguous_format)
                for name, tensor in tensors.items()
            }

        state_dict = copy_tensors(self.model.state_dict())
        moments = {
            index: copy_tensors(state) for index, state in self.optimizer.state_dict()["state"].items()
        }
        if is_cuda:
            torch.cuda.current_stream(device).synchronize()
        is_best = get_best_epoch(self.history, self._task.primary_metric) == len(self.history)
        return TrainerState(
            state_dict=state_dict,
            best_state_dict=state_dict if is_best else self._state.best_state_dict,
            optimizer_state=moments,
            scaler_state=self._scaler.state_dict(),
            history=list(self.history),
            should_stop=self.should_stop,
        )

    @torch.no_grad()
    def _test_and_write_results(self, run_directory: RunDirectory) -> None:
        task, model, splits = self._task, self.model, self._data.splits
        model.load_state_dict(self._state.best_state_dict)
        outputs: dict[str, EvaluationOutputs] = {
            name: evaluate_split(self._context, task, model, splits[name], self._arguments.num_workers)
            for name in ("test", "val")
            if name in splits
        }
        self._context.run_on_rank_zero(
            partial(write_results, run_directory, task, model, self._state, splits["test"], outputs)
        )


@contextmanager
def _autotune_convolutions(step_count: int) -> Iterator[None]:
    """Let cuDNN time its algorithms in a long run, unless the caller requires reproducible results."""
    cudnn, previous = torch.backends.cudnn, torch.backends.cudnn.benchmark
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = previous or (step_count >= _MIN_STEPS_TO_AUTOTUNE and not is_deterministic)
    try:
        yield
    finally:
        cudnn.benchmark = previous
