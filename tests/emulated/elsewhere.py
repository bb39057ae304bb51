"""Sends each kernel's call to a build of run_kernel.cc, while JAX stays in this process."""

import io
import subprocess

import jax
import numpy as np
from jax import lax

from jaxact.lowering._native import call, library


def as_stored(array):
    """NumPy gives a 4-bit integer a byte, and XLA half of one."""
    data = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
    return (data[::2] & 15 | data[1::2] << 4 if "int4" in array.dtype.name else data).tobytes()


def as_words(x):
    """A callback may run on a thread without `enable_x64`, where JAX would round float64."""
    return lax.bitcast_convert_type(x, np.uint32) if x.dtype == np.float64 else x


def send_calls_to(command, on_call):
    """`on_call` gets the kernel's name, and what the command wrote to stderr."""

    def elsewhere(kernel, operands, results, attributes):
        names, words = library.Encoded.of(attributes)

        def run(*arrays):
            process = subprocess.run(
                [*command, kernel.name, names, *map(str, words)],
                input=b"".join(map(as_stored, arrays)),
                capture_output=True,
            )
            assert process.returncode == 0, (kernel.name, attributes, process.stderr.decode())
            on_call(kernel.name, process.stderr.decode())
            output = io.BytesIO(process.stdout)
            return [
                np.frombuffer(output.read(y.size * y.dtype.itemsize), y.dtype).reshape(y.shape)
                for y in types
            ]

        types = [jax.eval_shape(as_words, y) for y in results]
        outputs = jax.pure_callback(run, types, *map(as_words, operands))
        pairs = zip(outputs, results, strict=True)
        return [lax.bitcast_convert_type(y, result.dtype) for y, result in pairs]

    call._call = elsewhere
