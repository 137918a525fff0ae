"""Seeding. `torch.manual_seed` is not used: it would also reseed the GPUs that a run does not use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def seed_generators(seed: int, *devices: torch.device) -> None:
    """Seed the default generators of the CPU and of `devices`."""
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)


@contextmanager
def preserve_random_state(*devices: torch.device) -> Iterator[None]:
    """Restore on exit the generators that `seed_generators` seeds."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            if device.type in ("cuda", "mps"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
