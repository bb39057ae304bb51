"""The numbers of this machine that the choice of a form and a kernel's scratch space depend on."""

import os
import sys
from typing import NamedTuple

from jaxact.lowering._native import library


class Machine(NamedTuple):
    """src/machine.h and src/cpu_features.h have the same facts for the kernels."""

    lanes: int  # The floats in a vector.
    cores: int
    fuses_multiply_add: bool
    multiplies_bfloat16: bool
    l2_floats: int = 2**17


def current() -> Machine:
    """Without a library AVX2 stands in, to tell which calls would have wanted a kernel."""
    if (loaded := library.status().library) is None:
        return Machine(8, cores(), fuses_multiply_add=True, multiplies_bfloat16=False)
    return Machine(loaded.lanes, cores(), loaded.fuses_multiply_add, loaded.multiplies_bfloat16)


def cores() -> int:
    """Those that this process may run on, as under `taskset`. XLA has a thread for each."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
