"""Compiles a function for an NVIDIA H200 with no card present, and estimates how long it runs.

XLA's GPU compiler needs only a description of the card. A kernel is taken to last as long as its
memory traffic or its instructions, whichever is slower, plus a launch. docs/gpu.md says how far
that agrees with timings. It needs the `gpu-estimate` extra, and the CPU as JAX's only platform.
"""

import functools
import math
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

_BYTES_PER_SECOND = 3.8e12
_INSTRUCTIONS_PER_SECOND = 25e12
_LAUNCH_SECONDS = 2e-6

_H200 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 60 * 2**20,
    "device_memory_size": 150 * 10**9,
    "memory_bandwidth": 4800 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}

_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z-]+)\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_LAUNCHING = {"fusion", "custom-call", "copy", "conditional", "while"}


class Kernel(NamedTuple):
    name: str
    traffic: int  # Bytes. An operand counts in full, even if only a slice of it is read.
    instructions: int  # Over all threads. A loop's body counts once, and a library call not at all.

    @property
    def seconds(self) -> float:
        limits = self.traffic / _BYTES_PER_SECOND, self.instructions / _INSTRUCTIONS_PER_SECOND
        return _LAUNCH_SECONDS + max(limits)

    def __str__(self) -> str:
        work = f"{self.traffic / 1e6:9.1f} MB {self.instructions / 1e6:8.0f} M instructions"
        return f"{self.seconds * 1e6:8.1f} µs {work}  {self.name}"


class Estimate(NamedTuple):
    kernels: list[Kernel]
    compile_seconds: float  # Of CPU time.
    hlo: str
    ptx: str

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def estimate(fn: Callable[..., Any], *operands: jax.ShapeDtypeStruct) -> Estimate:
    on_card = jax.sharding.SingleDeviceSharding(_card())
    lowered = jax.jit(fn).lower(*(x.update(sharding=on_card) for x in operands))
    with tempfile.TemporaryDirectory() as dump:
        before = time.process_time()
        compiled = lowered.compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        spent = time.process_time() - before
        ptx = "".join(file.read_text() for file in Path(dump).glob("*.ptx"))
        launches = "".join(file.read_text() for file in Path(dump).glob("*thunk_sequence.txt"))
    hlo = compiled.as_text() or ""
    return Estimate(_kernels(hlo, _instruction_counts(ptx, launches)), spent, hlo, ptx)


@functools.cache
def _card() -> Any:
    jax.devices()  # This registers the CUDA plugin.
    hardware = " ".join(f"{key}: {value}" for key, value in _H200.items())
    target = (
        f'gpu_device_info {{ {hardware} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H200" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    )
    topology = topologies.get_topology_desc("h200", "cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def _instruction_counts(ptx: str, launches: str) -> dict[str, int]:
    """For each PTX entry point, its length times the number of its threads."""
    lengths = {}
    for entry in ptx.split(".entry ")[1:]:
        lines = entry.partition("\n}\n")[0].splitlines()
        lengths[entry.partition("(")[0]] = sum(bool(re.match(r"\t[@a-z].*;$", s)) for s in lines)
    return {
        name: lengths.get(name, 0) * math.prod(_numbers(grid)) * math.prod(_numbers(block))
        for name, grid, block in re.findall(r"(\w+) grid: \[(.*?)\] threads: \[(.*?)\]", launches)
    }


def _kernels(hlo: str, instruction_counts: dict[str, int]) -> list[Kernel]:
    program = list(_INSTRUCTION.finditer(hlo.partition("\nENTRY ")[2]))
    sizes = {step["name"]: _size(step["type"]) for step in program}
    kernels = []
    for step in program:
        if step["opcode"] in _LAUNCHING:
            name, operands = step["name"], re.findall(r"%([^\s,]+)", step["operands"])
            traffic = sum(sizes[array] for array in {name, *operands})
            count = instruction_counts.get(re.sub(r"[.-]", "_", name), 0)
            is_triton = "__triton" in step["attributes"]
            kernels.append(Kernel(name + " (Triton)" * is_triton, traffic, count))
    return kernels


def _size(hlo_type: str) -> int:
    """The bytes of a type such as `(bf16[8,128]{1,0}, pred[8]{0})`."""
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", hlo_type)
    return sum(int(bits or 8) * math.prod(_numbers(shape)) // 8 for bits, shape in arrays)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
