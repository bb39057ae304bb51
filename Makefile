# Each target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Here a fault in the C++ must stop the build, and not leave a package without kernels.
export JAXACT_REQUIRE_KERNELS ?= 1

.PHONY: demo test test-thorough lint docs compare bench models transformers gpu-estimate accuracy
.PHONY: programs layouts products sparse recurrent pretrained threads kernels gpu-check large sanitize
.PRECIOUS: $(VENV)/%.installed

# These run the kernels, and share one build of them.
demo test test-thorough compare programs bench models transformers accuracy large: kernels
layouts products sparse recurrent pretrained threads: kernels

demo: JAXACT_REQUIRE_KERNELS = 0
demo: $(VENV)/demo.installed  # Train a network on handwritten digits.
	$(BIN)/python examples/train_digits.py

# Tracing and compiling touch much fresh memory, and huge pages save a tenth of their time.
test test-thorough compare: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

test: $(VENV)/test.installed
	$(BIN)/pytest -n auto --dist worksteal -m "not thorough" $(ARGS)

test-thorough: $(VENV)/test.installed  # The slowest tests, and the other cases of those with many.
	$(BIN)/pytest -n auto --dist worksteal -m thorough $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/docs.installed  # The manual, in build/site.
	$(BIN)/mkdocs build --strict

compare: $(VENV)/compare.installed  # Against PyTorch: random configurations, and its own samples.
	$(BIN)/python tests/compare_torch.py
	$(BIN)/python tests/compare_op_db.py

programs: $(VENV)/programs.installed  # Other people's whole programs, with and without accelerate.
	$(BIN)/python bench/whole_programs.py $(ARGS)

bench: $(VENV)/bench.installed  # Operators beside stock JAX and PyTorch.
	$(BIN)/python bench/speed.py $(ARGS)

models: $(VENV)/bench.installed  # Convolutional networks beside their peers.
	$(BIN)/python bench/models.py $(ARGS)

layouts: $(VENV)/programs.installed  # Equinox's ResNets beside their channels-last twins.
	$(BIN)/python bench/layouts.py $(ARGS)

products: $(VENV)/bench.installed  # Few rows against the machine's limit, and gradients beside peers.
	$(BIN)/python bench/products.py rows $(ARGS)
	$(BIN)/python bench/products.py gradients $(ARGS)

sparse: $(VENV)/bench.installed  # Sparse products and message passing beside their peers.
	$(BIN)/python bench/sparse.py $(ARGS)

recurrent: $(VENV)/programs.installed $(VENV)/bench.installed  # LSTMs and GRUs beside their peers.
	$(BIN)/python bench/recurrent.py $(ARGS)

pretrained: $(VENV)/pretrained.installed  # SmolLM2 and MiniLM, only wrapped, beside their peers.
	$(BIN)/python bench/pretrained.py smollm2
	$(BIN)/python bench/pretrained.py minilm

threads: $(VENV)/bench.installed  # How busy large calls would keep 16 and 64 threads.
	PATH="$(abspath $(BIN)):$$PATH"; \
	cmake -S . -B build/native -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DJAXACT_RUN_KERNEL=ON -DCMAKE_CXX_FLAGS=-march=native \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python \
	&& cmake --build build/native --target run_kernel
	PYTHONPATH=tests/emulated $(BIN)/python bench/threads.py build/native/run_kernel $(ARGS)

transformers: $(VENV)/bench.installed  # Attention, cross-entropy and a small GPT, beside their peers.
	$(BIN)/python bench/transformer_operators.py $(ARGS)
	$(BIN)/python bench/gpt.py

# Kernel times on an H200, estimated without one. Its JAX needs Python 3.12, and no C++ kernels.
GPU_PYTHON ?= python3.12
GPU_VENV := $(VENV)-gpu
gpu-estimate: $(GPU_VENV)/installed
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python bench/gpu_estimate.py $(ARGS)

$(GPU_VENV)/installed: pyproject.toml
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet -Cwheel.cmake=false --editable '.[gpu-estimate]'
	touch $@

# Tests, bounds and timings on a GPU. It installs nothing, and its limits add up to under 9 minutes.
GPU_TESTS := lowering/gpu/test_gpu_programs.py lowering/gpu/test_gpu_moments.py primitives/test_values.py \
	primitives/test_hard_inputs.py primitives/activations/test_activation_accuracy.py \
	primitives/softmax primitives/attention
gpu-check: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu-check:
	timeout 20 $(PYTHON) -c 'import jax; print(jax.devices("gpu")[0].device_kind, jax.__version__)'
	failed=0; \
	timeout -s INT -k 10 230 $(PYTHON) -m pytest -p no:benchmark -n auto --maxprocesses 12 \
		--dist worksteal -W 'ignore:jaxact runs more slowly' $(GPU_TESTS:%=tests/%) || failed=1; \
	timeout 100 $(PYTHON) bench/accuracy.py --stride 1021 || failed=1; \
	timeout 170 $(PYTHON) bench/gpu_timings.py || failed=1; \
	exit $$failed

accuracy: $(VENV)/bench.installed  # Every float32 input of every activation.
	$(BIN)/python bench/accuracy.py $(ARGS)

large: $(VENV)/test.installed  # More than 2**32 elements; needs 20 GiB of memory.
	$(BIN)/python tests/large/sparse.py
	$(BIN)/python tests/large/huge.py

# The kernels under AddressSanitizer and UBSan; needs GCC. LANES=16 checks AVX-512's vector width on
# a machine without it.
SANITIZED := $(abspath build/sanitized)
SANITIZE := -O0 -g1 -DJAXACT_INLINE= -fsanitize=address,undefined -fno-sanitize-recover=all
ROUNDS ?= 10
sanitize: $(VENV)/test.installed
	CXXFLAGS="$(SANITIZE) $(if $(LANES),-DJAXACT_LANES=$(LANES))" $(BIN)/pip install --quiet \
		--no-deps --upgrade --target $(SANITIZED) -Ccmake.build-type=None .
	for isa in baseline avx512; do \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(SANITIZED) JAXACT_MAX_ISA=$$isa \
		$(BIN)/python tests/native_cases.py 100 $(ROUNDS) || exit; \
	done

include tools/toolchains.mk

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The package without its kernels. It finds them once they are installed beside it.
$(VENV)/linked: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -Cwheel.cmake=false --editable .
	touch $@

SITE_PACKAGES = $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')

ifdef WHEEL  # The kernels of that wheel, in place of a build.
kernels: $(VENV)/linked
	$(BIN)/python -m zipfile -e $(WHEEL) build/wheel
	install -D -t "$(SITE_PACKAGES)/jaxact/lowering/_native" build/wheel/jaxact/lowering/_native/*.so
else
kernels: $(VENV)/kernels.installed  # Compiles only what has changed.
	PATH="$(abspath $(BIN)):$$PATH"; \
	cmake -S . -B $(VENV)/kernels -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-DCMAKE_INSTALL_PREFIX="$(SITE_PACKAGES)" \
	&& cmake --build $(VENV)/kernels --target install || test $(JAXACT_REQUIRE_KERNELS) = 0
endif

# Asked for by name, pip keeps the package above and adds only the extra's requirements.
# Those of keras-hub would include TensorFlow, which its models do not need.
$(VENV)/%.installed: $(VENV)/linked
	$(BIN)/pip install --quiet 'jaxact[$*]'
	$(if $(filter test programs,$*),$(BIN)/pip install --quiet --no-deps keras-hub==0.32.0)
	touch $@
