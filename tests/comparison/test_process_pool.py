import signal
import subprocess
import sys
import threading
import time
from functools import partial
from types import ModuleType

import pytest

import frugalconv as fc
from frugalconv.comparison.process_pool import run_in_process_pool

pytestmark = pytest.mark.slow


def test_workers_exit_when_parent_is_killed():
    script = """
import os, time
from frugalconv.comparison.process_pool import run_in_process_pool
def kill_parent(parent_pid=os.getpid()):
    os.getppid = lambda: parent_pid  # As on Windows.
    os.kill(parent_pid, 9)
    time.sleep(3600)
run_in_process_pool([kill_parent, lambda: time.sleep(3600)], 2)
"""
    # subprocess.run returns only when every process has closed the output pipes.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).returncode == -9


def test_failed_or_killed_worker_stops_the_pool():
    with pytest.raises(fc.UsageError, match="no model is named"):
        run_in_process_pool([partial(time.sleep, 3600), partial(fc.create_model, "lenett")], 2)
    with pytest.raises(fc.UsageError, match="cannot be pickled"):
        run_in_process_pool([threading.Lock().locked] * 2, 2)
    with pytest.raises(fc.UsageError, match="smaller jobs value"):
        run_in_process_pool([partial(time.sleep, 3600), partial(signal.raise_signal, signal.SIGKILL)], 2)


def test_function_that_workers_cannot_import_is_a_usage_error(monkeypatch):
    module = ModuleType("only_in_parent")
    exec("def do_nothing(): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(fc.UsageError, match="cannot unpickle"):
        run_in_process_pool([module.do_nothing] * 2, 2)
