"""Progress on standard error: a bar in a terminal, and a line for each epoch."""

from collections.abc import Iterator
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from frugalconv.utils.metric_formats import METRIC_FORMATS


class ProgressReporter:
    def __init__(self, epoch_count: int, visible: bool, title: str) -> None:
        """A `title` marks one of several runs in the same terminal, and disables the bar."""
        self._epoch_count, self._prefix = epoch_count, f"{title}: " if title else ""
        self._console = Console(stderr=True, quiet=not visible, highlight=False)
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=3,  # Drawing holds the GIL.
            disable=not visible or bool(title) or not self._console.is_terminal,
        )
        self._task_id = self._bar.add_task("")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def track_batches(self, batches: list[slice], epoch: int) -> Iterator[slice]:
        self._bar.reset(
            self._task_id, total=len(batches), description=f"epoch {epoch + 1}/{self._epoch_count}"
        )
        for batch in batches:
            yield batch
            self._bar.advance(self._task_id)

    def report_epoch(self, row: dict[str, float]) -> None:
        summaries = [_format_split(row, split) for split in ("train", "val") if f"{split}_loss" in row]
        line = "  ".join([f"epoch {row['epoch']}/{self._epoch_count}", *summaries, f"{row['seconds']:.1f} s"])
        self._console.out(self._prefix + line)


def _format_split(row: dict[str, float], split: str) -> str:
    parts = [split, f"loss {row[f'{split}_loss']:#.4g}"]
    for name, metric_format in METRIC_FORMATS.items():
        if (value := row.get(f"{split}_{name}")) is not None:
            parts.append(f"{metric_format.label} {metric_format.format_with_unit(value)}")
    return " ".join(parts)
