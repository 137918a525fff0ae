"""This process's device, and its communication with the other processes that `torchrun` started."""

import atexit
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from frugalconv.errors import UsageError

T = TypeVar("T")

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_DOWNLOAD_TIMEOUT = timedelta(days=7)


class DistributedContext(NamedTuple):
    device: torch.device
    world_size: int = 1
    rank: int = 0
    local_rank: int = 0
    is_torchrun: bool = False

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Broadcast the result or `UsageError` of `function`. Only rank 0 may access the run directory."""
        if self.world_size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [function()]
            except UsageError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UsageError):
            raise outcome[0]
        return outcome[0]

    @contextmanager
    def enter_on_rank_zero(self, manager: AbstractContextManager[T]) -> Iterator[T]:
        """Enter `manager` on rank 0 only, and yield its value on every rank."""
        with ExitStack() as stack:
            yield self.run_on_rank_zero(lambda: stack.enter_context(manager))

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def local_rank_zero_first(self) -> Iterator[None]:
        """Run a block on local rank 0 of each machine, and then on the other ranks."""
        if self.world_size == 1:
            yield
            return
        group: Any = dist.new_group(backend="gloo", timeout=_DOWNLOAD_TIMEOUT)
        if self.local_rank > 0:
            dist.barrier(group)
        yield
        if self.local_rank == 0:
            dist.barrier(group)
        dist.barrier(group)
        dist.destroy_process_group(group)


def resolve_device(name: str | torch.device) -> torch.device:
    device_counters = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count, "cpu": lambda: 1}
    if match := re.fullmatch("(auto|cpu|cuda|mps)(?::([0-9]{1,3}))?", str(name).lower()):
        index = int(match[2] or 0)
        for device_type, count_devices in device_counters.items():
            if match[1] in ("auto", device_type) and index < count_devices():
                return torch.device("cpu") if device_type == "cpu" else torch.device(device_type, index)
    raise UsageError(f"device {str(name)!r} is not available here: use auto, cpu, cuda, cuda:N or mps")


def init_distributed(device_name: str | torch.device) -> DistributedContext:
    """Resolve the device and, under `torchrun`, join the default process group."""
    device = resolve_device(device_name)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return DistributedContext(device)
    if ":" in str(device_name):
        raise UsageError(
            f"under torchrun each process takes its own GPU: use {device.type}, not {device_name}"
        )
    if device.type == "mps":
        raise UsageError("torch.distributed does not support device 'mps': under torchrun, use cpu")
    local_rank, process_count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if device.type == "cuda":
        if process_count > (gpu_count := torch.cuda.device_count()):
            raise UsageError(
                f"torchrun started {process_count} processes here, but the number of GPUs is {gpu_count}"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        atexit.register(_destroy_process_group)
    return DistributedContext(device, dist.get_world_size(), dist.get_rank(), local_rank, is_torchrun=True)


def _destroy_process_group() -> None:
    if dist.is_initialized():  # The user's script may have destroyed it.
        dist.destroy_process_group()
