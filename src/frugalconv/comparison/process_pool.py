"""Runs trials in parallel processes. Small networks train faster on one core each than on shared cores."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pickle import PicklingError
from typing import TypeVar

import torch

from frugalconv.errors import UsageError, summarize_error
from frugalconv.training.process import configure_process

T = TypeVar("T")


def run_in_process_pool(calls: Sequence[Callable[[], T]], jobs: int) -> list[T]:
    """Return the result of each call. `jobs` workers divide torch's threads; one error stops them all."""
    from joblib import Parallel, delayed
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    thread_count = max(1, torch.get_num_threads() // jobs)
    log_level = logging.getLogger("frugalconv").getEffectiveLevel()
    pool = Parallel(
        jobs,
        backend="loky",
        batch_size=1,
        max_nbytes=None,
        initializer=_initialize_worker,
        # joblib reuses the workers of an earlier call unless these arguments differ.
        initargs=(_get_liveness_pipe()[0], Path.cwd(), list(sys.path), thread_count, log_level),
        idle_worker_timeout=2,  # An idle worker retains the memory of its largest run.
    )
    try:
        return pool(delayed(call)() for call in calls)
    except PicklingError as error:
        raise UsageError(
            f"the data or a setting cannot be pickled for worker processes (jobs={jobs}): use jobs=1"
        ) from error
    except TerminatedWorkerError as error:
        raise UsageError(
            f"a worker process terminated unexpectedly, possibly out of memory (jobs={jobs}). "
            "Rerun with a smaller jobs value to resume"
        ) from error
    except BrokenProcessPool as error:
        raise UsageError(
            f"a worker process cannot unpickle a model or the data (jobs={jobs}): define it in __main__ "
            "or in a module on sys.path, or use jobs=1"
        ) from error


def check_picklable(value: object, description: str) -> None:
    """Raise `UsageError` if `value` cannot be sent to a worker. Lambdas and `__main__` classes can."""
    import cloudpickle

    try:
        cloudpickle.dumps(value)
    except Exception as error:  # A __reduce__ method can raise any type.
        raise UsageError(
            f"{description} cannot be pickled for worker processes ({summarize_error(error)}): use jobs=1"
        ) from error


@functools.cache
def _get_liveness_pipe() -> tuple[Connection, Connection]:
    """Return the read and write ends of a pipe that this process holds open until it exits."""
    return Pipe(duplex=False)


def _initialize_worker(
    parent_pipe: Connection,
    working_directory: Path,
    import_paths: list[str],
    thread_count: int,
    log_level: int,
) -> None:
    threading.Thread(target=_exit_when_parent_exits, args=[parent_pipe], daemon=True).start()
    os.chdir(working_directory)
    sys.path[:] = import_paths
    configure_process(thread_count, log_level)


def _exit_when_parent_exits(parent_pipe: Connection) -> None:
    """Block until the parent process exits, then exit: an orphaned worker would keep its run locked.

    End of file on the pipe signals the exit on every system; on Windows, `os.getppid()` does not change.
    """
    with suppress(EOFError, OSError):
        parent_pipe.recv_bytes()
    os._exit(1)
