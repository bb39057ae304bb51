"""`python -m jaxact`: versions, devices, and which native kernels loaded or why none did."""

import platform

import jax
import jaxlib
import numpy

import jaxact
from jaxact.lowering._core.setting import current_setting
from jaxact.lowering._native import library


def main() -> None:
    modules = (jaxact, jax, jaxlib, numpy)
    print(*(f"{module.__name__} {module.__version__}" for module in modules), sep=", ")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in jax.devices()))
    print("implementation:", current_setting().implementation)
    status = library.status()
    if status.library is None:
        print(f"native kernels: none, because {status.problem}. Every operator runs as StableHLO.")
    else:
        print(f"native kernels ({status.library.isa}):", ", ".join(status.library.kernels))


if __name__ == "__main__":
    main()
