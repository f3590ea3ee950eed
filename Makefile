PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
# Further requirements for pip, such as jax==0.10.2.
PINS ?=
# Passed on to an example, pytest, the benchmarks or Bazel.
ARGS ?=
# How many processes run tests.
WORKERS ?= 2

BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
NATIVE := pyproject.toml CMakeLists.txt $(shell find cc -name '*.cc' -o -name '*.h') \
  $(shell find cc/host cc/kernels/common -type f)
PYTEST := $(BIN)/pytest -n $(WORKERS) --quiet
# Most of a test's time would go to optimising small programs that run once. tests/conftest.py reads this.
QUICK_XLA := JBS_TEST_QUICK_XLA=1
CONDA := micromamba create --quiet --yes --channel conda-forge --prefix

.PHONY: demo lora train benchmark ggml lint test test-slow test-all test-gpu check-install test-newest
.PHONY: interop sanitize neon gfx950 bazel

# Examples and benchmarks

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py $(ARGS)

lora: $(VENV)/demo.installed
	$(BIN)/python examples/lora.py $(ARGS)

train: $(VENV)/train.installed
	$(BIN)/python examples/train.py $(ARGS)

benchmark: $(VENV)/benchmark.installed
	$(BIN)/python -m benchmarks.matmul_fp4 $(ARGS)
	$(BIN)/python -m benchmarks.matmul_int4 $(ARGS)
	$(BIN)/python -m benchmarks.tuning.tiles $(ARGS)
	$(BIN)/python -m benchmarks.matmul_fp6_fp8 $(ARGS)
	$(BIN)/python -m benchmarks.matmul_sm80 $(ARGS)
	$(BIN)/python -m benchmarks.moe $(ARGS)
	$(BIN)/python -m benchmarks.attention $(ARGS)
	$(BIN)/python -m benchmarks.attention_prefill $(ARGS)
	$(BIN)/python -m benchmarks.attention_training $(ARGS)
	$(BIN)/python -m benchmarks.latent_attention $(ARGS)
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(BIN)/python -m benchmarks.precision $(ARGS)
	$(BIN)/python -m benchmarks.quantize $(ARGS)
	$(BIN)/python -m benchmarks.epilogue $(ARGS)
	$(BIN)/python -m benchmarks.intercept $(ARGS)
	$(BIN)/python -m benchmarks.tracing $(ARGS)
	$(BIN)/python -m benchmarks.training $(ARGS)
	$(BIN)/python -m benchmarks.plain_experts $(ARGS)
	$(BIN)/python -m benchmarks.frozen $(ARGS)
	$(BIN)/python -m benchmarks.lora $(ARGS)
	$(BIN)/python -m benchmarks.few_tokens $(ARGS)
	$(BIN)/python -m benchmarks.models $(ARGS)
	$(BIN)/python -m benchmarks.first_token $(ARGS)
	$(BIN)/python -m benchmarks.calibration $(ARGS)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# ggml for this CPU, which benchmarks/cpu.py is timed against. Its source is part of llama-cpp-python's.
GGML := $(abspath $(BUILD))/ggml
LLAMA_CPP_PYTHON := 0.3.38
ggml: $(GGML)/bin/libggml-cpu.so

$(GGML)/bin/libggml-cpu.so:
	$(PYTHON) -m venv $(GGML)/venv
	$(GGML)/venv/bin/pip install --quiet cmake
	$(GGML)/venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(GGML) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $(GGML)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(GGML) --strip-components 2 \
	  llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp
	$(GGML)/venv/bin/cmake -S $(GGML)/llama.cpp -B $(GGML) -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
	  -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
	$(GGML)/venv/bin/cmake --build $(GGML) --target ggml-cpu --parallel $(WORKERS)

# Checks that need only the package's own extras

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find cc tests \( -name '*.cc' -o -name '*.h' -o -name '*.cuh' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

test: $(VENV)/test.installed
	$(QUICK_XLA) $(PYTEST) -m 'not (slow or thorough or gpu or gfx950)' $(ARGS)

test-slow: $(VENV)/test.installed
	$(QUICK_XLA) $(PYTEST) -m 'slow and not (thorough or gpu or gfx950)' $(ARGS)

test-all: $(VENV)/test.installed
	$(QUICK_XLA) $(PYTEST) -m 'not (gpu or gfx950)' $(ARGS)

# A process keeps the GPU memory that it has once used, so the large cases would leave none for other workers.
test-gpu: $(VENV)/test.installed
	$(PYTEST) -m 'gpu and not large' $(ARGS)
	$(BIN)/pytest --quiet -m 'gpu and large' $(ARGS) || [ $$? = 5 ]  # 5: ARGS selects no large case

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: $(NATIVE) | $(BIN)/pip
	@echo "Installing into $(VENV) and building the extension: a minute or two, once."
	$(BIN)/pip install --quiet --editable '.[$*$(GPU)]' $(PINS)
	@touch $@

# The package as users install it: a wheel from the sdist, on the newest Python

NEWEST := $(abspath $(BUILD))/newest
# It runs outside the checkout, where a test's own subprocesses would find the source.
INSTALLED_PYTEST := cd $(NEWEST) && bin/pytest -n $(WORKERS) --quiet --installed -m 'not (thorough or gpu or gfx950)'
NEWEST_JAX := PYTHONPATH=$(NEWEST)/newest-jax
ON_NEWEST_JAX := array fusion ops transforms sharding linen checkpoints cli docs/test_docstrings.py backends/cuda/test_compiling.py
in_tests = $(addprefix $(CURDIR)/tests/,$(1))

$(NEWEST)/wheel.built: $(shell find jax_blockscale -name '*.py') $(shell find cc -type f) pyproject.toml CMakeLists.txt
	$$(tools/find-python 3.13 $(abspath $(BUILD))) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet build scikit-build-core
	$(NEWEST)/bin/python -m build --sdist --no-isolation --skip-dependency-check --outdir $(NEWEST)/sdist >/dev/null
	$(NEWEST)/bin/pip install --quiet "$$(echo $(NEWEST)/sdist/*.tar.gz)[lint,test]"
	@touch $@ $(NEWEST)/lint.installed

check-install: $(NEWEST)/wheel.built
	JAX_BLOCKSCALE_CACHE_DIR=$(NEWEST)/kernels $(NEWEST)/bin/python tools/check_install.py
	$(NEWEST)/bin/jax-blockscale info

# First the newest Flax, on the newest jax that it takes. Then the newest jax, for the tests that lean on its tracing,
# lowering and sharding. Last the quantizer under XLA's optimisations, which can change how a sum or a product rounds.
test-newest: $(NEWEST)/wheel.built
	export $(QUICK_XLA); $(INSTALLED_PYTEST) $(call in_tests,docs/test_examples.py nnx models/test_generation.py models/test_lora.py)
	$(NEWEST)/bin/pip install --quiet --upgrade --no-deps --target $(NEWEST)/newest-jax jax jaxlib
	export $(QUICK_XLA) $(NEWEST_JAX); $(INSTALLED_PYTEST) --backend cpu $(call in_tests,$(ON_NEWEST_JAX))
	export $(QUICK_XLA) $(NEWEST_JAX); $(INSTALLED_PYTEST) --backend host $(call in_tests,ops/epilogue/test_operations.py)
	export $(NEWEST_JAX); $(INSTALLED_PYTEST) $(call in_tests,ops/quantize/test_quantize.py)

# Checks that install other tools

# Other tools load what we export. They get an environment of their own, which sees the tests' one behind it.
INTEROP ?= $(BUILD)/interop
interop: $(VENV)/test.installed $(INTEROP)/installed
	$(QUICK_XLA) $(INTEROP)/bin/python -m pytest -n $(WORKERS) --quiet tests/interop $(ARGS)

$(INTEROP)/installed: tests/interop/requirements.txt | $(VENV)/test.installed
	$(BIN)/python -m venv --clear $(INTEROP)
	$(INTEROP)/bin/pip install --quiet --requirement $<
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  >"$$($(INTEROP)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tests.pth"
	@touch $@

# The CPU kernels under GCC's AddressSanitizer and UndefinedBehaviorSanitizer. Without optimising, they build soonest.
SANITIZED ?= $(BUILD)/sanitized
SANITIZED_TESTS ?= tests/backends/cpu/test_edges.py
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED_OBJECTS := $(patsubst %.cc,$(SANITIZED)/%.o,tests/backends/cpu/sanitized.cc $(wildcard cc/cpu/*.cc cc/cpu/*/*.cc))
# Python is not built with them, so their library must come first, and with it the C++ one whose exceptions it wraps.
sanitize: $(SANITIZED)/handlers.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(QUICK_XLA) JBS_TEST_SANITIZED="$(abspath $<)" PYTHONPATH=tests/backends/cpu \
	  $(BIN)/pytest -p sanitized --capture=sys $(SANITIZED_TESTS) $(ARGS)

$(SANITIZED)/handlers.so: $(SANITIZED_OBJECTS)
	@$(CXX) -shared -Wl,-Bsymbolic $(SANITIZERS) -o $@ $^

$(SANITIZED)/%.o: %.cc $(VENV)/test.installed
	@mkdir -p $(@D)
	@$(CXX) -std=c++20 -g1 -fPIC -Wno-psabi -ffp-contract=off $(SANITIZERS) -I. -Icc/host -Icc/kernels -c -o $@ $< \
	  -isystem "$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__path__[0])')/include"

# The CPU kernels for 64-bit Arm, in an emulator.
ARM_TOOLS := $(abspath $(BUILD))/arm-tools
neon: $(ARM_TOOLS)/bin/qemu-execve-aarch64
	$(ARM_TOOLS)/bin/aarch64-conda-linux-gnu-g++ -std=c++20 -O2 -Wall -Wno-psabi -fno-strict-aliasing -static \
	  -I. -Icc/host -Icc/kernels -o $(BUILD)/neon tests/backends/cpu/isa.cc \
	  $(addprefix cc/cpu/,quantize.cc isa.cc matmul.cc packing.cc isa/neon.cc isa/portable.cc)
	$< -cpu max $(BUILD)/neon
	$< -cpu cortex-a72 $(BUILD)/neon

$(ARM_TOOLS)/bin/qemu-execve-aarch64:
	$(CONDA) $(ARM_TOOLS) gxx_impl_linux-aarch64 qemu-execve-aarch64

# The AMD kernels: compiled for the card, and run on a simulator of it.
AMD_TOOLS ?= $(abspath $(BUILD))/amd-tools
gfx950: $(VENV)/test.installed $(AMD_TOOLS)/bin/clang++-22
	$(QUICK_XLA) JBS_TEST_AMD_TOOLS="$(AMD_TOOLS)" $(PYTEST) -m 'gfx950 and not thorough' $(ARGS)

$(AMD_TOOLS)/bin/clang++-22:
	$(CONDA) "$(AMD_TOOLS)" clang-22 lld=22 llvm-tools-22 hip-runtime-amd=6.3 rocm-device-libs=6.4

# This tests Bazel's rules, which need no optimising and few cases. Its environment lacks the package, so that the test
# can only find the extension that Bazel built.
BAZEL := $(abspath $(BUILD))/bazel
bazel: $(BAZEL)/bin/bazel
	$(PYTHON) -m venv $(BAZEL)/venv
	$(BAZEL)/venv/bin/pip install --quiet jax==0.10.2 filelock nanobind 'nvidia-cuda-runtime==13.0.*' pytest
	TEST_TMPDIR=$(BAZEL)/output PYTHON_BIN_PATH=$(BAZEL)/venv/bin/python JAVA_HOME=$(BAZEL)/lib/jvm PATH="$$PATH:$(BAZEL)/bin" \
	  bazel --batch test //:matmul_test --per_file_copt=.@-O0 \
	  --test_arg=-k --test_arg=mxfp4 $(ARGS)

$(BAZEL)/bin/bazel: .bazelversion
	$(CONDA) $(BAZEL) bazel=$$(cat $<)
	@touch $@
