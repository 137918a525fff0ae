"""Process-wide settings, for the command line and for worker processes. Library calls do not apply them."""

import ctypes
import io
import logging
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def configure_process(threads: int | None, log_level: int = logging.INFO) -> None:
    logger = logging.getLogger("frugalconv")
    logger.setLevel(log_level)
    # Under torchrun, only rank 0 prints.
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        logger.setLevel(logging.ERROR)
        sys.stdout = io.StringIO()
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns large blocks to the system, and each step faults its tensors in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
    if threads is not None:
        import torch

        torch.set_num_threads(threads)
