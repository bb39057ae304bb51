# The targets that build the kernels with other compilers than the system's. They run on x86-64 Linux,
# and fetch those from conda-forge with micromamba.
TOOLCHAINS := $(abspath build/toolchains)
CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
ALONE := $(BIN)/pip install --quiet --no-deps --upgrade --target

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

clang: $(VENV)/linked | $(TOOLCHAINS)/clang
	CXX=$(TOOLCHAINS)/clang/bin/clang++ CXXFLAGS=-Werror LDFLAGS=-static-libstdc++ \
		$(ALONE) build/clang .
	for isa in baseline avx2 avx512; do \
		PYTHONPATH=build/clang JAXACT_MAX_ISA=$$isa $(BIN)/python tests/native_cases.py 200 2 || exit; \
	done

SYSROOT := $(TOOLCHAINS)/clang/aarch64-conda-linux-gnu/sysroot
aarch64: $(VENV)/linked | $(TOOLCHAINS)/clang $(TOOLCHAINS)/aarch64
	CXX=$(TOOLCHAINS)/clang/bin/clang++ LDFLAGS=-static-libstdc++ \
		CXXFLAGS="-Werror --target=aarch64-conda-linux-gnu --sysroot=$(SYSROOT)" \
		CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64" \
		$(ALONE) build/aarch64 .
	$(BIN)/pip install --quiet --upgrade --target build/aarch64 --only-binary :all: \
		--python-version 3.12 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 jax
	PYTHONPATH=build/aarch64 $(TOOLCHAINS)/clang/bin/qemu-execve-aarch64 -L $(SYSROOT) \
		$(TOOLCHAINS)/aarch64/bin/python tests/native_cases.py 300 2

# GCC 12 is the compiler of the benchmark's figures.
$(TOOLCHAINS)/manylinux:
	$(CREATE) $@ gxx_linux-64=12 sysroot_linux-64=2.17

$(TOOLCHAINS)/clang:
	$(CREATE) $@ clangxx gxx_linux-64 gxx_linux-aarch64 qemu-execve-aarch64

$(TOOLCHAINS)/aarch64:
	$(CREATE) $@ --platform linux-aarch64 python=3.12 libstdcxx
