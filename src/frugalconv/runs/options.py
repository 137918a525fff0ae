"""Options of a training run that are not stored in its configuration."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from frugalconv.data.identity import FileHashCache


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    device: str | torch.device = "auto"
    progress: bool = True
    progress_title: str = ""  # For concurrent runs in one terminal: prefixes each line and disables the bar.
    output_directory: str | Path | None = None
    parent_directory: Path = Path("runs")  # Without `output_directory`, a numbered directory is created here.
    resume: bool = False
    wait_for_lock: bool = False  # Wait for another process that is writing the run, instead of failing.
    file_hash_cache: FileHashCache = field(default_factory=dict, repr=False)  # A comparison's runs share it.
