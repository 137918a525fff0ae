"""The run directory. It holds JSON, CSV and safetensors, so reading it never executes stored code."""

import csv
import glob
import hashlib
import io
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from frugalconv.data import Array
from frugalconv.errors import UsageError, summarize_error
from frugalconv.runs.config import Config, ModelLoadingConfig, RunConfig, parse_config
from frugalconv.runs.migrations import FORMAT_VERSION, migrate_config
from frugalconv.runs.model_building import build_model_from_config
from frugalconv.runs.options import RunOptions
from frugalconv.utils.files import generate_numbered_paths, write_atomically
from frugalconv.utils.memory import is_allocation_failure

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
METRICS_FILE = "metrics.json"
HISTORY_FILE = "history.csv"
CHECKPOINT_FILE = "checkpoint.safetensors"
TRAINING_HASHES_FILE = "seen.safetensors"
_LOCK_FILE = ".lock"
_CHECKSUM_KEY = "sha256"
_RECORD_KEYS = ("digests", "groups", "source")  # For the fields of `SampleRecord`.
_PARSE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError),
    safetensors.SafetensorError,
)

_logger = logging.getLogger("frugalconv")


class SampleRecord(NamedTuple):
    """The hashes in seen.safetensors. Runs of formats 2 and 3 have only the first field."""

    training_hashes: Array  # Of the training and validation samples, including those of an `init` run.
    group_hashes: Array | None = None  # Of the ids of their groups.
    source_hashes: Array | None = None  # Of all samples in the run's data, in the order of its fingerprint.


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    @contextmanager
    def open(cls, config: RunConfig, options: RunOptions, default_name: str) -> Iterator[Self]:
        """Create or resume the run of `config`, and lock its directory unless the run is finished."""
        if options.output_directory is None:
            directory = cls._find_or_create(options.parent_directory / default_name, config, options.resume)
        else:
            directory = cls(options.output_directory)
        with ExitStack() as stack:
            if options.resume and directory.has_file(CONFIG_FILE):
                directory._check_same_config(config)
                if not directory.is_finished() or directory.has_file(CHECKPOINT_FILE):
                    stack.enter_context(directory.acquire_lock(options.wait_for_lock))
                # The checkpoint remains if the process was killed just after it wrote the metrics.
                if directory.is_finished() and directory.has_file(CHECKPOINT_FILE):
                    (directory.path / CHECKPOINT_FILE).unlink()
            else:
                directory._check_directory_empty()
                stack.enter_context(directory.acquire_lock())
                directory._check_directory_empty()  # Another process may have written it before the lock.
                directory.write_json(CONFIG_FILE, config.to_dict())
            yield directory

    @classmethod
    def _find_or_create(cls, base_path: Path, config: RunConfig, resume: bool) -> Self:
        """Return the last of NAME, NAME-2, ... that has `config` if resuming; otherwise create the next."""
        if resume:
            for directory in list_runs_newest_first(base_path.parent, f"{glob.escape(base_path.name)}*"):
                with suppress(UsageError):  # Another run may be damaged, or have a later format.
                    if not directory.read_config().find_differences(config):
                        return cls(directory.path)
        base_path.parent.mkdir(parents=True, exist_ok=True)
        for path in generate_numbered_paths(base_path):
            with suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path)

    def _check_same_config(self, config: RunConfig) -> None:
        if changed_keys := self.read_config().find_differences(config):
            raise UsageError(
                f"{self.path} was started with a different {changed_keys[0]!r}: resume with the settings in "
                f"its {CONFIG_FILE}, or start a new run from its weights with --init"
            )

    def _check_directory_empty(self) -> None:
        if self.path.exists() and (
            not self.path.is_dir()
            or any(file.name != _LOCK_FILE and file.suffix != ".partial" for file in self.path.iterdir())
        ):
            raise UsageError(
                f"{self.path} already exists: choose another --out, or continue its run with --resume"
            )

    @contextmanager
    def acquire_lock(self, wait: bool = False) -> Iterator[None]:
        """Hold the write lock. The operating system releases it if the process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            acquired_lock = lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise UsageError(
                    f"another process is writing {self.path}: wait for it, or choose another --out"
                ) from None
            _logger.warning("waiting for another process, which is writing %s", self.path)
            acquired_lock = lock.acquire(poll_interval=0.5)
        with acquired_lock:
            yield
        if self.is_finished():  # A finished run is never written again.
            (self.path / _LOCK_FILE).unlink(missing_ok=True)

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def is_finished(self) -> bool:
        return self.has_file(METRICS_FILE)

    def write_bytes(self, name: str, content: bytes) -> None:
        try:
            write_atomically(self.path / name, content)
        except OSError as error:
            raise UsageError(
                f"could not write {self.path / name} ({error.strerror}). Existing files are intact: "
                "fix the cause, then rerun the command (train needs --resume)"
            ) from error

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        self.write_bytes(name, text.encode(errors="backslashreplace"))

    def write_tensors(self, name: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        copies = {
            key: tensor.cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        checksum = _compute_checksum(copies, metadata)
        self.write_bytes(name, safetensors.torch.save(copies, metadata | {_CHECKSUM_KEY: checksum}))

    def write_history(self, history: list[dict[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self.write_bytes(HISTORY_FILE, text.getvalue().encode())

    def write_sample_record(self, record: SampleRecord) -> None:
        arrays = zip(_RECORD_KEYS, record, strict=True)
        tensors = {key: torch.tensor(array) for key, array in arrays if array is not None}
        self.write_tensors(TRAINING_HASHES_FILE, tensors)

    @contextmanager
    def wrap_read_errors(self, name: str, must_exist: bool = True) -> Iterator[Path]:
        """Yield a file's path, and turn an error in parsing it into a `UsageError` that names the file."""
        if must_exist and not self.has_file(name):
            cause = "not a complete run directory"
            if self.has_file(CONFIG_FILE) and not self.is_finished():
                cause = "an unfinished run; continue it with --resume"
            raise UsageError(f"{self.path} has no {name}: it is {cause}")
        try:
            yield self.path / name
        except UsageError:
            raise
        except _PARSE_ERRORS as error:
            if is_allocation_failure(error):
                raise UsageError(f"loading {self.path / name} ran out of memory") from error
            raise UsageError(f"{self.path / name} is damaged ({summarize_error(error)})") from error

    def read_json(self, name: str) -> dict[str, Any]:
        with self.wrap_read_errors(name) as path:
            return dict(json.loads(path.read_bytes()))

    def read_metrics(self) -> dict[str, Any]:
        return self.read_json(METRICS_FILE)

    def read_weights(self) -> dict[str, Tensor]:
        return self.read_tensors(WEIGHTS_FILE)[0]

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return a file's tensors and metadata. Files of formats 1 and 2 have no checksum to verify."""
        with self.wrap_read_errors(name) as path, safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
            checksum = metadata.pop(_CHECKSUM_KEY, None)
            if checksum is not None and checksum != _compute_checksum(tensors, metadata):
                raise UsageError(f"{path} is damaged (its checksum does not match): restore it from a copy")
        return tensors, metadata

    def read_sample_record(self) -> SampleRecord | None:
        """Return None for a run of format 1, or on a torch Dataset."""
        if not self.has_file(TRAINING_HASHES_FILE):
            return None
        with self.wrap_read_errors(TRAINING_HASHES_FILE):
            arrays = {
                key: tensor.numpy() for key, tensor in self.read_tensors(TRAINING_HASHES_FILE)[0].items()
            }
            return SampleRecord(arrays[_RECORD_KEYS[0]], *map(arrays.get, _RECORD_KEYS[1:]))

    def read_config(self) -> RunConfig:
        return self.read_config_as(RunConfig)

    def read_config_as(self, config_type: type[Config]) -> Config:
        entries = self.read_json(CONFIG_FILE)
        with self.wrap_read_errors(CONFIG_FILE):
            version = entries.get("format_version")
            if type(version) is not int or version < 1:
                raise ValueError(f"format_version cannot be {version!r}")
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{self.path} has format {version}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade frugalconv"
                )
            return parse_config(config_type, migrate_config(entries))


def list_runs_newest_first(parent: Path, pattern: str) -> list[RunDirectory]:
    """Return the directories that match `pattern`, as NAME-10, NAME-9, ..., NAME."""
    paths = sorted(parent.glob(pattern), key=lambda path: (len(path.name), path.name), reverse=True)
    return list(map(RunDirectory, paths))


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """Return the SHA-256 of the metadata and of each contiguous tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load(run: str | Path, model: nn.Module | None = None) -> nn.Module:
    """Load the trained model of a run.

    Args:
        run: The run directory, or a `Run`.
        model: The module to load the weights into. Required if, and only if, the run was trained on a
            module instead of a model name: a run stores no code.

    Returns:
        The model in eval mode, on the CPU unless `model` is on another device. It takes preprocessed input
        of shape `(N, *in_shape)`.
    """
    run_directory = RunDirectory(run)
    config = run_directory.read_config_as(ModelLoadingConfig)
    with run_directory.wrap_read_errors(CONFIG_FILE):
        network = build_model_from_config(config.model, len(config.classes), model)
    with run_directory.wrap_read_errors(WEIGHTS_FILE):
        try:
            network.load_state_dict(run_directory.read_weights(), assign=next(network.parameters()).is_meta)
        except RuntimeError as error:
            if model is None:
                raise
            raise UsageError(
                f"the weights of {run_directory.path} do not fit this module: {error}"
            ) from error
    network.eval()
    return network
