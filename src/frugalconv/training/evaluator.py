"""Runs a model over a validation or test split."""

from contextlib import closing

import numpy as np
import torch
from torch import nn

from frugalconv.data import Split
from frugalconv.errors import DivergenceError
from frugalconv.tasks import Task
from frugalconv.tasks.base import EvaluationOutputs
from frugalconv.training.batch_loader import BatchLoader, StagedBatch
from frugalconv.training.capturability import is_capturable
from frugalconv.training.cuda_graphs import GraphRunner
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.memory_budget import MemoryBudget


class Evaluator:
    """Evaluates one split repeatedly. Its device-resident samples and CUDA graphs last until `close`."""

    def __init__(
        self,
        context: DistributedContext,
        task: Task,
        model: nn.Module,
        split: Split,
        budget: MemoryBudget,
        *,
        cache_samples: bool = False,
        allow_graphs: bool = True,
        num_workers: int | None = None,
    ) -> None:
        self._context, self._task, self._model = context, task, model
        is_fixed = task.has_fixed_evaluation_shape
        self._loader = BatchLoader(
            task,
            split,
            budget,
            augment=False,
            cache_samples=cache_samples and is_fixed,
            num_workers=num_workers,
        )
        use_graphs = allow_graphs and is_fixed and context.world_size == 1 and is_capturable(model)
        self._runner = GraphRunner(budget, enabled=use_graphs)
        # The shards are not padded, so that every sample counts once.
        self._indices = np.array_split(np.arange(len(split.samples)), context.world_size)[context.rank]
        batch_size = task.evaluation_batch_size
        self._batches = [
            slice(start, start + batch_size) for start in range(0, len(self._indices), batch_size)
        ]

    def close(self) -> None:
        self._runner.close()

    @torch.no_grad()
    def compute_outputs(self) -> EvaluationOutputs:
        """Return the outputs of all ranks' samples, on the CPU."""
        self._model.eval()
        with closing(self._loader.stage_batches(self._indices, self._batches)) as staged_batches:
            batch_outputs = [self._runner.run(self._evaluate_batch, staged) for staged in staged_batches]
        # They are copied to the host only now, since each copy synchronizes the device.
        shard = _concatenate_outputs(batch_outputs) if batch_outputs else None
        outputs = _concatenate_outputs(list(filter(None, self._context.all_gather_object(shard))))
        if not all(rows.isfinite().all() for rows in outputs.values()):
            raise DivergenceError("the model gives NaN or infinite scores: train with a lower learning_rate")
        return outputs

    def _evaluate_batch(self, staged: StagedBatch) -> EvaluationOutputs:
        return self._task.evaluate_batch(self._model, *self._loader.prepare_batch(staged))


def evaluate_split(
    context: DistributedContext, task: Task, model: nn.Module, split: Split, num_workers: int | None = None
) -> EvaluationOutputs:
    budget = MemoryBudget(context.device)
    with closing(Evaluator(context, task, model, split, budget, num_workers=num_workers)) as evaluator:
        return evaluator.compute_outputs()


def _concatenate_outputs(parts: list[EvaluationOutputs]) -> EvaluationOutputs:
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}
