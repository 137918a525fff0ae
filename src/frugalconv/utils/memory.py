"""Memory limits, and allocation failures."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frugalconv.errors import UsageError

_CGROUP_LIMIT_PATHS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALLOCATOR_MESSAGES = "DefaultCPUAllocator", "out of memory", "std::bad_alloc"


def get_memory_limit(device: str) -> float:
    """Return the total bytes of `device` or of the container; infinity if the system reports none."""
    if device.startswith("cuda"):
        import torch  # The command line imports this module before torch.

        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows does not overcommit, so the allocation itself fails.
        return float("inf")
    limits = [path.read_text().strip() for path in _CGROUP_LIMIT_PATHS if path.is_file()]
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(subject: str, required_bytes: float, device: str, advice: str) -> None:
    """Raise `UsageError` if `subject` needs more memory than `device` has."""
    if required_bytes > (limit := get_memory_limit(device)):
        raise UsageError(
            f"{subject} needs at least {required_bytes / 2**30:,.1f} GiB of memory, and device {device!r} "
            f"has {limit / 2**30:,.1f} GiB: {advice}"
        )


def is_allocation_failure(error: BaseException) -> bool:
    """Return whether `error` means out of memory, which torch reports on the CPU as a `RuntimeError`."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in _ALLOCATOR_MESSAGES)
    )


@contextmanager
def wrap_allocation_errors(advice: str) -> Iterator[None]:
    """Turn an allocation failure into a `UsageError` of one line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_allocation_failure(error):
            raise
        size = re.search(r"ried to allocate ([\d.]+ \w+)", str(error))
        detail = f" while allocating {size[1]}" if size else ""
        raise UsageError(f"out of memory{detail}: {advice}") from error
