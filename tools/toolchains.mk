# The targets that build the kernels with other compilers than the system's. They run on x86-64 Linux,
# and fetch those from conda-forge with micromamba.
TOOLCHAINS := $(abspath build/toolchains)
CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

.PHONY: dist portability clang aarch64

# An sdist, and from it a wheel that needs no newer system than jaxlib's does.
dist: $(VENV)/dist.installed | $(TOOLCHAINS)/manylinux
	$(BIN)/python -c 'import sys; assert sys.version_info < (3, 15), "This Python lacks the oldest jaxlib."'
	rm -rf dist build/unrepaired
	CXX=$(TOOLCHAINS)/manylinux/bin/x86_64-conda-linux-gnu-g++ \
		LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL" \
		$(BIN)/python -m build --outdir build/unrepaired
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat manylinux_2_27_x86_64 --only-plat \
		--wheel-dir dist build/unrepaired/*.whl
	cp build/unrepaired/*.tar.gz dist

# The kernels against the portable formulas, on random geometries.
portability: clang aarch64

CLANG := $(TOOLCHAINS)/clang
clang: $(VENV)/linked | $(CLANG)
	CXX=$(CLANG)/bin/clang++ CXXFLAGS=-Werror LDFLAGS=-static-libstdc++ \
		$(BIN)/pip install --quiet --no-deps --upgrade --target build/clang .
	for isa in baseline avx2 avx512; do \
		PYTHONPATH=build/clang JAXACT_MAX_ISA=$$isa $(BIN)/python tests/native_cases.py 200 2 || exit; \
	done

SYSROOT := $(CLANG)/aarch64-conda-linux-gnu/sysroot
aarch64: kernels | $(CLANG)
	$(CLANG)/bin/cmake -S . -B build/aarch64 -DJAXACT_RUN_KERNEL=ON -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT=$(SYSROOT) \
		-DCMAKE_CXX_COMPILER=$(CLANG)/bin/clang++ -DCMAKE_CXX_COMPILER_TARGET=aarch64-conda-linux-gnu \
		-DCMAKE_CXX_FLAGS=-Werror -DCMAKE_EXE_LINKER_FLAGS="-static-libstdc++ -static-libgcc" \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(CLANG)/bin/cmake --build build/aarch64 --target run_kernel --parallel $$(nproc)
	PYTHONPATH=tests $(BIN)/python tests/emulated/check.py 300 2 \
		$(CLANG)/bin/qemu-execve-aarch64 -L $(SYSROOT) build/aarch64/run_kernel

# GCC 12 is the compiler of the benchmark's figures.
$(TOOLCHAINS)/manylinux:
	$(CREATE) $@ gxx_linux-64=12 sysroot_linux-64=2.17

$(CLANG):
	$(CREATE) $@ clangxx cmake gxx_linux-64 gxx_linux-aarch64 qemu-execve-aarch64
