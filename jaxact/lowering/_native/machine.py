"""The numbers of this machine that the choice of a form and a kernel's scratch space depend on."""

import os
import sys
from typing import NamedTuple

from jaxact.lowering._native import library


class Machine(NamedTuple):
    """src/machine.h has the same numbers for the kernels."""

    isa: str
    lanes: int  # The floats in a vector.
    cores: int
    multiplies_bfloat16: bool
    l2_floats: int = 2**17


def current() -> Machine:
    """Without a library AVX2 stands in, to tell which calls would have wanted a kernel."""
    loaded = library.status().library
    isa = "avx2" if loaded is None else loaded.isa
    return Machine(
        isa,
        lanes=4 << library.ISAS.index(isa),
        cores=cores(),
        multiplies_bfloat16=isa == "avx512" and library.loaded().has_avx512_bf16(),
    )


def cores() -> int:
    """Those that this process may run on, as under `taskset`. XLA has a thread for each."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
