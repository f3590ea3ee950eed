PYTHON ?= python3
VENV ?= .venv
# Further requirements for pip, such as jax==0.10.2.
PINS ?=
# Passed on to an example, pytest, the benchmark or Bazel.
ARGS ?=

BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
NATIVE := pyproject.toml CMakeLists.txt $(shell find cc -name '*.cc' -o -name '*.h') $(shell find cc/host cc/kernels/common -type f)

.PHONY: demo lora train test lint benchmark interop sanitize neon gfx950 bazel

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py $(ARGS)

lora: $(VENV)/demo.installed
	$(BIN)/python examples/lora.py $(ARGS)

train: $(VENV)/train.installed
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find cc tests \( -name '*.cc' -o -name '*.h' -o -name '*.cuh' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

benchmark: $(VENV)/benchmark.installed
	$(BIN)/python -m benchmarks.matmul_fp4 $(ARGS)
	$(BIN)/python -m benchmarks.tuning.tiles $(ARGS)
	$(BIN)/python -m benchmarks.matmul_fp6_fp8 $(ARGS)
	$(BIN)/python -m benchmarks.matmul_sm80 $(ARGS)
	$(BIN)/python -m benchmarks.moe $(ARGS)
	$(BIN)/python -m benchmarks.attention $(ARGS)
	$(BIN)/python -m benchmarks.precision $(ARGS)
	$(BIN)/python -m benchmarks.quantize $(ARGS)
	$(BIN)/python -m benchmarks.epilogue $(ARGS)
	$(BIN)/python -m benchmarks.training $(ARGS)
	$(BIN)/python -m benchmarks.models $(ARGS)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# Other tools load what we export. They get an environment of their own, which sees the tests' one behind it.
INTEROP ?= build/interop
interop: $(VENV)/test.installed $(INTEROP)/installed
	$(INTEROP)/bin/python -m pytest -n 2 tests/interop $(ARGS)

$(INTEROP)/installed: tests/interop/requirements.txt | $(VENV)/test.installed
	$(BIN)/python -m venv --clear $(INTEROP)
	$(INTEROP)/bin/pip install --quiet --requirement $<
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  >"$$($(INTEROP)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tests.pth"
	@touch $@

# The CPU kernels under GCC's AddressSanitizer and UndefinedBehaviorSanitizer. Without optimising, they build soonest.
SANITIZED ?= build/sanitized
SANITIZED_TESTS ?= tests/backends/cpu/test_edges.py
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED_OBJECTS := $(patsubst %.cc,$(SANITIZED)/%.o,tests/backends/cpu/sanitized.cc $(wildcard cc/cpu/*.cc cc/cpu/*/*.cc))
# Python is not built with them, so their library must come first, and with it the C++ one whose exceptions it wraps.
sanitize: $(SANITIZED)/handlers.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  JBS_TEST_SANITIZED="$(abspath $<)" PYTHONPATH=tests/backends/cpu $(BIN)/pytest -p sanitized --capture=sys $(SANITIZED_TESTS) $(ARGS)

$(SANITIZED)/handlers.so: $(SANITIZED_OBJECTS)
	@$(CXX) -shared -Wl,-Bsymbolic $(SANITIZERS) -o $@ $^

$(SANITIZED)/%.o: %.cc $(VENV)/test.installed
	@mkdir -p $(@D)
	@$(CXX) -std=c++20 -g1 -fPIC -Wno-psabi -ffp-contract=off $(SANITIZERS) -I. -Icc/host -Icc/kernels -c -o $@ $< \
	  -isystem "$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__path__[0])')/include"

# The CPU kernels for 64-bit Arm, in an emulator.
ARM_CXX ?= aarch64-linux-gnu-g++
QEMU ?= qemu-aarch64
neon:
	mkdir -p build
	$(ARM_CXX) -std=c++20 -O2 -Wall -Wno-psabi -fno-strict-aliasing -static -I. -Icc/host -Icc/kernels -o build/cpu_isa \
	  tests/backends/cpu/isa.cc cc/cpu/quantize.cc cc/cpu/isa.cc cc/cpu/matmul.cc cc/cpu/packing.cc \
	  cc/cpu/isa/neon.cc cc/cpu/isa/portable.cc
	$(QEMU) -cpu max build/cpu_isa
	$(QEMU) -cpu cortex-a72 build/cpu_isa

# The AMD kernels: compiled for the card, and run on a model of it. The compilers come from conda-forge.
AMD_TOOLS ?= build/amd-tools
gfx950: $(VENV)/test.installed $(AMD_TOOLS)/bin/clang++-22
	JBS_TEST_AMD_TOOLS="$(AMD_TOOLS)" $(BIN)/pytest -n 2 -m gfx950 $(ARGS)

$(AMD_TOOLS)/bin/clang++-22:
	micromamba create --quiet --yes --prefix "$(abspath $(AMD_TOOLS))" --channel conda-forge \
	  clang-22 lld=22 llvm-tools-22 hip-runtime-amd=6.3 rocm-device-libs=6.4

# An environment without the package, so that the test can only find the extension that Bazel built.
bazel:
	$(PYTHON) -m venv build/bazel-venv
	build/bazel-venv/bin/pip install --quiet jax==0.10.2 filelock nanobind 'nvidia-cuda-runtime==13.0.*' pytest
	PYTHON_BIN_PATH="$(CURDIR)/build/bazel-venv/bin/python" bazel --batch test //:matmul_test $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: $(NATIVE) | $(BIN)/pip
	@echo "Installing into $(VENV) and building the extension: a minute or two, once."
	$(BIN)/pip install --quiet --editable '.[$*$(GPU)]' $(PINS)
	@touch $@
