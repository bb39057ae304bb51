"""Finds the kernel library for this CPU, checks it, and registers its handler with XLA."""

import ctypes
import functools
import hashlib
import importlib.metadata
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jaxlib
import numpy as np

from jaxact.shapes._core.arguments import one_of

ISAS = ("baseline", "avx2", "avx512")

Attribute: TypeAlias = bool | int | float | Sequence[int]

_FOLDER = Path(__file__).parent
_NOT_BUILT = (
    "the C++ kernels were not built when jaxact was installed (they need GCC or Clang as the "
    "compiler, and `pip install --verbose` shows why their build fails)"
)
_OTHER_FFI = (
    f"jaxlib {jaxlib.__version__} does not take kernels that were built for this version of XLA's "
    "FFI. Install a newer jaxact, or build this one again with `pip install --no-build-isolation`"
)


class Encoded(NamedTuple):
    """A kernel's attributes, as src/attributes.h reads them."""

    names: str
    words: np.ndarray

    @classmethod
    def of(cls, attributes: Mapping[str, Attribute]) -> "Encoded":
        words: list[Any] = []
        for value in attributes.values():
            if isinstance(value, float):
                words += [-1, np.float64(value).view(np.int64)]
            else:
                words += [np.size(value), *np.ravel(value).tolist()]
        return cls("".join(f"{name} " for name in attributes), np.array(words, np.int64))


class Library:
    """The kernels of one instruction set, built from the sources in this package."""

    def __init__(self, isa: str) -> None:
        self.isa = isa
        path = library_path(isa)
        self._dll = ctypes.CDLL(str(path))
        if _digest_of(self._dll) != source_digest():
            raise RuntimeError(
                f"{path} was built from other sources than this jaxact's. Install jaxact again"
            )
        self._dll.jaxact_kernel_name.restype = ctypes.c_char_p
        self._dll.jaxact_scratch_bytes.restype = ctypes.c_int64
        self._dll.jaxact_handler_scratch_bytes.restype = ctypes.c_int64
        # Up to this size, the handler provides a call's scratch space; src/runtime.cc says why.
        self.handler_scratch_bytes: int = self._dll.jaxact_handler_scratch_bytes()
        self.lanes: int = self._dll.jaxact_lanes()
        self.fuses_multiply_add = bool(self._dll.jaxact_fuses_multiply_add())
        self.multiplies_bfloat16 = bool(self._dll.jaxact_multiplies_bfloat16())
        names = itertools.takewhile(bool, map(self._dll.jaxact_kernel_name, itertools.count()))
        self.kernels = sorted(name.decode() for name in names)

    def supported_isas(self) -> tuple[str, ...]:
        """The instruction sets that this CPU runs."""
        return ISAS[: self._dll.jaxact_best_isa() + 1]

    def register(self) -> None:
        # A handler that jaxlib refuses would stop the backend from starting. Once it has started,
        # the refusal is an ordinary exception.
        jax.devices("cpu")
        for name in self.kernels:
            handler = jax.ffi.pycapsule(self._dll.jaxact_handler)
            try:
                jax.ffi.register_ffi_target(f"jaxact_{name}", handler, platform="cpu")
            except jax.errors.JaxRuntimeError as error:
                raise RuntimeError(f"{str(error).rstrip('.')}. {_OTHER_FFI}") from error

    def scratch_bytes(self, kernel: str, attributes: Encoded, threads: int) -> int:
        """The size of a call's scratch space."""
        problem = ctypes.create_string_buffer(256)
        size = self._dll.jaxact_scratch_bytes(
            kernel.encode(),
            attributes.names.encode(),
            attributes.words.ctypes,
            ctypes.c_int64(len(attributes.words)),
            ctypes.c_int64(threads),
            problem,
            ctypes.c_int64(len(problem)),
        )
        if size < 0:
            raise ValueError(f"jaxact_{kernel}: {problem.value.decode()}")
        return size


class Status(NamedTuple):
    """The library that loaded, or why none did."""

    library: Library | None = None
    problem: str | None = None


def load_native() -> bool:
    """Registers the native kernels now.

    They register themselves when a program is first lowered, so only a program that loads an
    already compiled executable needs this. It starts JAX's CPU backend.

    Returns:
      Whether there are any kernels. If not, `python -m jaxact` says why.

    Raises:
      ValueError: if `JAXACT_MAX_ISA` names no instruction set.

    Examples:
      >>> isinstance(jaxact.load_native(), bool)
      True
    """
    return status().library is not None


@functools.cache
def status() -> Status:
    cap = one_of("jaxact", "JAXACT_MAX_ISA", os.environ.get("JAXACT_MAX_ISA") or ISAS[-1], ISAS)
    try:
        if not library_path("baseline").exists():
            return Status(problem=_NOT_BUILT)
        allowed = Library("baseline").supported_isas()[: ISAS.index(cap) + 1]
        library = Library(allowed[-1])
        library.register()
    except importlib.metadata.PackageNotFoundError:
        return Status(problem="jaxact is not installed, so its kernels have not been built")
    except (OSError, RuntimeError) as error:
        return Status(problem=f"the kernel library was refused: {error}")
    return Status(library)


def loaded() -> Library:
    """For a native candidate that was chosen."""
    library = status().library
    assert library is not None, "Without a library, no native candidate is chosen."
    return library


def library_path(isa: str) -> Path:
    """Beside this file or, if the package is imported from a checkout, where it was installed."""
    beside = _FOLDER / f"kernels_{isa}.so"
    if beside.exists():
        return beside
    installed = importlib.metadata.distribution("jaxact")
    return Path(str(installed.locate_file(f"jaxact/lowering/_native/{beside.name}")))


@functools.cache
def source_digest() -> str:
    """Identifies the package's C++ sources. CMakeLists.txt computes the same for the library."""
    sources = (path for path in _FOLDER.parent.glob("*/src/*") if path.suffix in (".cc", ".h"))
    hashes = (hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(sources, key=str))
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def _digest_of(dll: ctypes.CDLL) -> str | None:
    if not hasattr(dll, "jaxact_digest"):
        return None
    dll.jaxact_digest.restype = ctypes.c_char_p
    return dll.jaxact_digest().decode()
