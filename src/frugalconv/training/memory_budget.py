"""How much GPU memory may go to cached samples and CUDA graphs, which a run can do without."""

import torch

# An eager step, a graph's private memory pool, and as much again for fragmentation and validation.
_RESERVED_WORKING_SETS = 3


class MemoryBudget:
    def __init__(self, device: torch.device) -> None:
        self.device, self._working_set_bytes = device, 0
        if device.type == "cuda":
            torch.cuda.empty_cache()  # Blocks cached by earlier work would count as this run's working set.

    def measure_spare_bytes(self) -> int:
        """Return the memory that the steps do not need, which may be negative. Call it after a step.

        The blocks that torch's allocator has cached by then are an upper bound on a step's working set.
        """
        if self.device.type != "cuda":
            return 0
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        reserved_bytes = torch.cuda.memory_reserved(self.device)
        allocated_bytes = torch.cuda.memory_allocated(self.device)
        process_limit = int(total_bytes * torch.cuda.get_per_process_memory_fraction(self.device))
        # The maximum, because graph capture and cuDNN's autotuning empty the cache.
        self._working_set_bytes = max(self._working_set_bytes, reserved_bytes - allocated_bytes)
        usable_bytes = min(free_bytes + reserved_bytes, process_limit) - allocated_bytes
        return usable_bytes - _RESERVED_WORKING_SETS * self._working_set_bytes
