"""Runs native_cases.py with each kernel's call sent to another program, such as an emulator.

JAX itself stays on this machine, since emulating its compiler would take hours.
Usage: check.py SEED ROUNDS COMMAND..., where the command starts a build of run_kernel.cc.
"""

import io
import subprocess
import sys

import jax
import native_cases
import numpy as np

from jaxact.lowering._native import call, library


def as_stored(array):
    """NumPy gives a 4-bit integer a byte, and XLA half of one."""
    data = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
    return (data[::2] & 15 | data[1::2] << 4 if "int4" in array.dtype.name else data).tobytes()


def main(seed, rounds, command):
    ran = set()

    def elsewhere(kernel, operands, results, attributes):
        names, numbers = library.Encoded.of(attributes)
        words = [kernel.name, names, *map(str, numbers)]

        def run(*arrays):
            data = b"".join(map(as_stored, arrays))
            output = io.BytesIO(subprocess.check_output([*command, *words], input=data))
            ran.add(kernel.name)
            return [
                np.frombuffer(output.read(y.size * y.dtype.itemsize), y.dtype).reshape(y.shape)
                for y in results
            ]

        return jax.pure_callback(run, list(results), *operands)

    call._call = elsewhere
    assert not native_cases.check_rounds(seed, rounds), "A kernel ran on this machine."
    native_cases.assert_all_ran(ran)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
