"""The checks between Python and C++: on calls, libraries, executables and failing tasks."""

import collections
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import ROOT, on_cpu, python, temporary_bytes
from jax.experimental.serialize_executable import serialize

import jaxact
from jaxact.lowering._native import library, machine
from jaxact.lowering._native.call import call_kernel

PACKAGE = Path(jaxact.__file__).parent
MATRIX, TRANSPOSED = np.ones((4, 5), np.float32), jax.ShapeDtypeStruct((5, 4), np.float32)
SIZES = {"batch": 1, "rows": 4, "columns": 5}
CALL_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    assert jaxact.load_native(), library.status().problem
    with on_cpu():
        yield


def call_handler(operand, sizes, **attributes):
    """Calls the transposition kernel without the checks of the lowering."""
    call = jax.ffi.ffi_call("jaxact_transpose", TRANSPOSED)
    attributes = library.Encoded.of(sizes)._asdict() | attributes
    return jax.block_until_ready(call(operand, kernel="transpose", **attributes))


BAD_ATTRIBUTES = [
    ({**SIZES, "rows": -4}, "'rows' is out of range"),
    (dict.fromkeys(SIZES, 2**40), "overflows"),
    ({"batch": 1, "rows": 4}, "'columns' is missing"),
    ({**SIZES, "conjugate": 1}, "'conjugate' is unknown"),
]


@pytest.mark.parametrize(
    "operand, sizes, message",
    [
        (MATRIX, {**SIZES, "columns": 6}, "size does not match"),
        (MATRIX.astype(np.int32), SIZES, "type does not match"),
        *((MATRIX, *bad) for bad in BAD_ATTRIBUTES),
    ],
)
def test_the_handler_checks_buffers_and_attributes(operand, sizes, message):
    with pytest.raises(CALL_ERRORS, match=f"jaxact_transpose: .*{message}"):
        call_handler(operand, sizes, digest=library.source_digest())


@pytest.mark.parametrize(
    "attributes, message",
    [
        *BAD_ATTRIBUTES,
        ({**SIZES, "rows": 4.0}, "'rows' must be integers"),
        ({**SIZES, "rows": (2, 2)}, "'rows' has the wrong length"),
    ],
)
def test_attributes_are_checked_while_lowering(attributes, message):
    with pytest.raises(ValueError, match=f"jaxact_transpose: .*{message}"):
        jax.eval_shape(lambda x: call_kernel("transpose", [x], [TRANSPOSED], **attributes), MATRIX)


@pytest.mark.parametrize("words", [[], [1, 1, 1, 4], [1, 1, 1, 4, 9, 5], [1, 1, 1, 4, -7, 5]])
def test_the_handler_refuses_attributes_that_do_not_add_up(words):
    with pytest.raises(CALL_ERRORS, match="jaxact_transpose: the attributes are damaged"):
        call_handler(MATRIX, SIZES, digest=library.source_digest(), words=np.array(words, np.int64))


def test_attributes_are_read_by_name_in_any_order():
    sizes = dict(reversed(SIZES.items()))
    x = np.arange(20, dtype=np.float32).reshape(4, 5)
    np.testing.assert_array_equal(call_kernel("transpose", [x], [TRANSPOSED], **sizes)[0], x.T)


@pytest.mark.parametrize(
    "sizes, attributes",
    [
        (SIZES, {"digest": "0" * 64}),
        # As jaxact 0.1.0 called it.
        ({}, {"integers": np.array([1, 4, 5], np.int64), "reals": np.zeros(0)}),
    ],
)
def test_a_call_that_was_compiled_for_other_sources_is_refused(sizes, attributes):
    with pytest.raises(CALL_ERRORS, match="another version of jaxact. Compile it again"):
        call_handler(MATRIX, sizes, **attributes)


LOADER = """
import pickle, sys
import jax, jaxact
from jax.experimental.serialize_executable import deserialize_and_load

jax.config.update("jax_num_cpu_devices", 2)  # This fails if the import has started a backend.
assert jaxact.load_native()
with open(sys.argv[1], "rb") as file:
    program, args = pickle.load(file)
print(deserialize_and_load(*program, execution_devices=jax.devices()[:1])(*args).sum())
"""


def test_an_executable_runs_on_another_instruction_set_and_with_more_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    args = np.ones((31, 8192), np.float32), np.ones((1, 8192, 65), np.float32)
    path, lowered = tmp_path / "executable.pickle", jax.jit(jaxact.conv).lower(*args)
    assert "custom_call @jaxact_conv" in lowered.as_text() and "xui8>" in lowered.as_text()
    path.write_bytes(pickle.dumps((serialize(lowered.compile()), args)))
    assert float(python("-c", LOADER, path, JAXACT_MAX_ISA="baseline").stdout) == 31 * 8192 * 65


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has an affinity.")
def test_scratch_space_is_for_the_cores_that_the_process_may_use(monkeypatch):
    def scratch_bytes():
        jax.clear_caches()
        args = np.ones((31, 8192), np.float32), np.ones((1, 8192, 650), np.float32)
        return temporary_bytes(jaxact.conv, *args)

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        confined = scratch_bytes()
    finally:
        os.sched_setaffinity(0, allowed)
    monkeypatch.setattr(machine, "cores", lambda: 1)
    assert confined == scratch_bytes()
    monkeypatch.setattr(machine, "cores", lambda: 2)
    assert confined < scratch_bytes()


def test_python_and_the_kernels_assume_the_same_cache():
    header = (PACKAGE / "lowering/_native/src/machine.h").read_text()
    (kib,) = re.findall(r"kL2Floats = (\d+) \* kFloatsPerKiB", header)
    assert machine.current().l2_floats == int(kib) * 256


def test_no_type_is_defined_twice_in_a_namespace():
    """The linker would silently keep one of the two definitions of each inline method."""
    defined = collections.Counter()
    for path in PACKAGE.glob("lowering/*/src/*"):
        text = re.sub(r"(?ms)^namespace \{$.*?^\}  // namespace$", "", path.read_text())
        (namespace,) = re.findall(r"(?m)^namespace (\S+) \{$", text)
        types = re.findall(r"(?m)^(?:struct|class|enum class) (\w+)[^;\n]*\{", text)
        defined.update((namespace, name) for name in set(types))
    assert ("jaxact::linear", "Panel") in defined
    assert [name for name, count in defined.items() if count > 1] == []


def build(source, path, *options):
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), *options]
    subprocess.run([*command, "-xc++", "-", "-o", path], input=source, text=True, check=True)


# Its handler claims another version of the FFI, as one built on other headers would.
STUB = """
#include "xla/ffi/api/c_api.h"
extern "C" {
XLA_FFI_Error* jaxact_handler(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, MINOR};
  return nullptr;
}
#ifdef DIGEST
const char* jaxact_digest() { return DIGEST; }
#endif
int jaxact_best_isa() { return 0; }
const char* jaxact_kernel_name(int i) { return i ? nullptr : "max_pool"; }
int jaxact_lanes() { return 4; }
int jaxact_fuses_multiply_add() { return 0; }
int jaxact_multiplies_bfloat16() { return 0; }
long jaxact_handler_scratch_bytes() { return 0; }
long jaxact_scratch_bytes() { return 0; }
}
"""

WITH_LIBRARY = """
import pathlib, sys
import jax, jax.numpy as jnp
import jaxact
from jaxact.lowering._native import call, library

library.library_path = lambda isa: pathlib.Path(sys.argv[1])
"""

POOLS = """
import jax.numpy as jnp, jaxact

pool = lambda x: jaxact.max_pool(x, (2,))
x = jnp.arange(4.0)[:, None] * jnp.ones(2048)
(record,) = jaxact.explain(pool, x)
print(pool(x)[:, 0], record.implementation, jaxact.load_native(), record.declined.get("native"))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kind, reason",
    [
        ("future", "refused: INVALID_ARGUMENT"),
        ("past", "Install a newer jaxact, or build this one again"),
        ("without a digest", "built from other sources"),
        ("damaged", "refused"),
        ("missing", "compiler"),
    ],
)
def test_an_unusable_library_leaves_jaxact_on_stablehlo(tmp_path, kind, reason):
    path = tmp_path / "kernels.so"
    if kind in ("future", "past"):
        minor = 9999 if kind == "future" else 0
        build(STUB, path, f'-DDIGEST="{library.source_digest()}"', f"-DMINOR={minor}")
    elif kind == "without a digest":
        build(STUB, path, "-DMINOR=0")
    elif kind == "damaged":
        path.write_bytes(b"not a library")
    process = python("-Wdefault::RuntimeWarning", "-c", WITH_LIBRARY + POOLS, path)
    assert process.stdout.startswith("[1. 3.] cpu False") and reason in process.stdout
    assert process.stderr.count("RuntimeWarning: jaxact") == 1 and reason in process.stderr


@pytest.mark.thorough
def test_the_library_beside_the_package_is_used_until_a_source_changes(tmp_path):
    lowering = shutil.copytree(PACKAGE, tmp_path / "copied" / "jaxact") / "lowering"
    for isa in library.Library("baseline").supported_isas():
        shutil.copy(library.library_path(isa), lowering / "_native")
    # An editable install has a finder that would come before the copy.
    prelude = f"""
import importlib.machinery, sys
sys.meta_path.insert(0, importlib.machinery.PathFinder)
sys.path.insert(0, {str(tmp_path / "copied")!r})
"""
    assert python("-c", prelude + POOLS).stdout.startswith("[1. 3.] native True")
    with open(lowering / "_pooling/src/max_pool.cc", "a") as source:
        source.write("// Changed.\n")
    output = python("-Wdefault::RuntimeWarning", "-c", prelude + POOLS).stdout
    assert output.startswith("[1. 3.] cpu False")
    assert f"{lowering}/_native/kernels_baseline.so was built from other sources" in output


FAILING_KERNEL = """
const jaxact::Kernel kFailing("failing", [](jaxact::Attributes& attributes, jaxact::Plan& plan) {
  const jaxact::Index kind = attributes.integer("kind", 0);
  const auto y = plan.result<float>(64);
  for (int stage = 0; stage < 2; ++stage) {
    plan.add_stage(64, [=](const jaxact::Task& task) {
      if (task.index % 7 == 3 && kind == 1) throw std::runtime_error("a task went wrong");
      if (task.index % 7 == 3 && kind == 2) throw std::bad_alloc();
      if (task.index % 7 == 3 && kind == 3) throw 0;
      task[y][task.index] = stage;
    });
  }
});
"""

CALLS_FAILING_KERNEL = """
result = jax.ShapeDtypeStruct((64,), "float32")
for kind in 1, 2, 3, 0:
    try:
        print(call.call_kernel("failing", [], [result], kind=kind)[0].sum())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        print(str(error).splitlines()[0])
"""


def library_with(kernel, folder):
    path, digest = folder / "kernels.so", f'-DJAXACT_DIGEST="{library.source_digest()}"'
    build(
        f'#include "_native/src/runtime.cc"\n#include "_native/src/cpu_features.cc"\n{kernel}',
        path,
        f"-I{PACKAGE / 'lowering'}",
        digest,
    )
    return path


@pytest.mark.thorough
def test_an_exception_in_a_task_becomes_a_python_exception(tmp_path):
    path = library_with(FAILING_KERNEL, tmp_path)
    lines = python("-c", WITH_LIBRARY + CALLS_FAILING_KERNEL, path).stdout.splitlines()
    endings = ["a task went wrong", "out of memory", "jaxact failed", "64.0"]
    assert all(ending in line for line, ending in zip(lines, endings, strict=True))


CALLS_TWICE = """
x = jnp.arange(200_003.0)
(y,) = call.call_kernel("twice", [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)], count=x.size)
print(jnp.array_equal(y, 2 * x))
"""


@pytest.mark.thorough
def test_the_manual_s_recipe_for_a_kernel(tmp_path):
    page = (ROOT / "docs/contributing.md").read_text()
    path = library_with(page.split("```cpp")[1].split("```")[0], tmp_path)
    assert python("-c", WITH_LIBRARY + CALLS_TWICE, path).stdout == "True\n"
