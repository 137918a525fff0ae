"""Decides when checkpoints are written."""

from time import monotonic

from frugalconv.runs.checkpoint import TrainerState, save_checkpoint
from frugalconv.runs.directory import TRAINING_HASHES_FILE, RunDirectory, SampleRecord
from frugalconv.training.distributed import DistributedContext

_INTERVAL_TO_SAVE_RATIO = 50  # Limits saving checkpoints to 2% of the time.
_MAX_INTERVAL_SECONDS = 30


class Checkpointer:
    """Saves every epoch's state on rank 0, or on a GPU, where epochs can be short, at intervals.

    A thread cannot hide the cost instead, because safetensors holds the GIL while it serializes.
    """

    def __init__(
        self, run_directory: RunDirectory, context: DistributedContext, sample_record: SampleRecord | None
    ) -> None:
        self._run_directory, self._context, self._sample_record = run_directory, context, sample_record
        self._pending_state: TrainerState | None = None
        self._due_time = 0.0

    def update_state(self, state: TrainerState) -> None:
        if self._context.rank == 0:
            self._pending_state = state

    def save_if_due(self) -> None:
        if self._context.device.type != "cuda" or monotonic() >= self._due_time:
            self.save_pending_state()

    def save_pending_state(self) -> None:
        state, self._pending_state = self._pending_state, None
        if state is None:
            return
        start_time = monotonic()
        if self._sample_record is not None and not self._run_directory.has_file(TRAINING_HASHES_FILE):
            self._run_directory.write_sample_record(self._sample_record)
        save_checkpoint(self._run_directory, state)
        self._run_directory.write_history(state.history)
        end_time = monotonic()
        self._due_time = end_time + min(
            _INTERVAL_TO_SAVE_RATIO * (end_time - start_time), _MAX_INTERVAL_SECONDS
        )
