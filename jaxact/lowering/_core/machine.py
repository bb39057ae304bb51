"""What the choice of a form, and a kernel's scratch space, need to know of the machine."""

import os
import sys


def cores() -> int:
    """Those that this process may run on, as under `taskset`. XLA has a thread for each."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
