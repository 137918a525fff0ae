"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable, Sequence


def measure_median_seconds(
    functions: Sequence[Callable[[], object]], rounds: int = 5, seconds_per_round: float = 0.04
) -> list[float]:
    """Return every function's median time, calling it for `seconds_per_round` seconds in each of `rounds`.

    The functions are interleaved, so that a change in the machine's speed affects them equally.
    """
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, samples in zip(functions, durations, strict=True):
            function()  # Warm-up: compiles kernels and fills caches.
            deadline = time.perf_counter() + seconds_per_round
            while (start := time.perf_counter()) < deadline:
                function()
                samples.append(time.perf_counter() - start)
    return list(map(statistics.median, durations))
