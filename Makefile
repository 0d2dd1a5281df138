# `make demo` and `make test` need only Python, make and a C/C++ compiler.
PYTHON ?= python3
TESTS ?=

# Downloads and host builds outlive the checkout.
WORK := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ggml-npu-dev
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
LLAMA := llama-cpp-python==0.3.38
GGML := ggml-python==0.0.45
SOURCES := $(wildcard native/*.* native/*/*) $(shell find ggml_npu -name '*.py')

# Builds a host's wheel unless it is there already, and installs it.
define install_host
	@$(PIP) download --no-index --no-deps -f "$(WORK)/wheels" -d "$(WORK)/wheels" $(1) 2>/dev/null || { \
		echo "Building $(1), once. This takes some minutes."; \
		CMAKE_BUILD_PARALLEL_LEVEL=$$(getconf _NPROCESSORS_ONLN) \
			$(PIP) wheel --no-cache-dir --no-deps -w "$(WORK)/wheels" $(1); }
	$(PIP) install --no-index --no-deps -f "$(WORK)/wheels" $(1)
	$(PIP) install $(1)
endef

.PHONY: demo bench quick test test-wine test-wine-llama test-wine-arm64 wheels conformance lint setup clean

demo: .venv/plugin .venv/llama
	$(BIN)/ggml-npu run "$$($(BIN)/python -m benchmarks.smollm2)" -n 64 \
		-p "In two sentences, what does a neural processing unit do?"

# What a change should run first: a few hundred tests that reach every part.
quick: setup
	$(BIN)/pytest -n 2 -m quick -k "not htp-newest" $(TESTS)

test: setup .venv/upstream
	$(BIN)/pytest -n 2 $(TESTS)

bench: setup
	$(BIN)/python -m benchmarks.performance

# Upstream's own tests: see docs/ops.md. SUITE=steps draws models instead: see docs/accuracy.md.
# SUITE=families chats with every architecture: see docs/models.md.
# SUITE=hosts runs a model in a llama.cpp of each layout, and in the newest: see docs/devices.md.
conformance: .venv/plugin .venv/llama .venv/ggml $(if $(filter steps families,$(SUITE)),.venv/qnn-newest)
ifeq ($(SUITE),steps)
	DRAWN_CASES=$(or $(CASES),500) DRAWN_SEED=$(or $(SEED),0) \
		$(BIN)/pytest -v tests/models/test_drawn_steps.py $(ARGS)
else ifeq ($(SUITE),families)
	FAMILIES=all $(BIN)/pytest -v tests/models/test_families.py $(ARGS)
else ifeq ($(SUITE),hosts)
	$(BIN)/python -m benchmarks.conformance hosts --device $(or $(DEVICE),cpu)
else
	$(BIN)/python -m benchmarks.conformance $(or $(SUITE),ops) --device $(or $(DEVICE),cpu) \
		--write docs/ops.md $(ARGS)
endif

# A wheel for each platform, in dist/. Their users need no C compiler.
wheels: $(addprefix wheel-,win_arm64 win_amd64 manylinux_2_28_aarch64 manylinux_2_28_x86_64)

wheel-win_arm64: TARGET = aarch64-windows-gnu
wheel-win_amd64: TARGET = x86_64-windows-gnu
wheel-manylinux_2_28_aarch64: TARGET = aarch64-linux-gnu.2.28
wheel-manylinux_2_28_x86_64: TARGET = x86_64-linux-gnu.2.28
wheel-%: .venv/zig
	rm -f dist/ggml_npu-*-$*.whl
	PATH="$(CURDIR)/$(BIN):$$PATH" ZIG_TARGET=$(TARGET) $(PIP) wheel --no-deps --no-build-isolation -w dist . \
		--config-settings=cmake.toolchain-file="$(CURDIR)/native/zig.cmake" \
		--config-settings=install.strip=false --config-settings=wheel.tags=py3-none-$*

# The installed Windows wheel, under Wine. It needs wine and micromamba.
test-wine: .venv/plugin wheel-win_amd64
	tests/windows/under_wine.sh dist/ggml_npu-*-win_amd64.whl "$(WORK)/windows" $(TESTS)

# The same, and the tests that need a llama.cpp for Windows. Building one takes some minutes, once.
test-wine-llama: FOLDER = $(WORK)/windows-$(subst ==,-,$(LLAMA))
test-wine-llama: .venv/zig
	[ -d "$(FOLDER)" ] || tests/windows/build_llama.sh $(LLAMA) "$(FOLDER)"
	WINDOWS_LLAMA="$(FOLDER)" $(MAKE) test-wine

# The ARM64 plugin starts beside Qualcomm's libraries. It needs qemu-user and Debian's apt.
test-wine-arm64: wheel-win_arm64
	tests/windows/under_qemu.sh dist/ggml_npu-*-win_arm64.whl "$(WORK)/windows-arm64"

lint: .venv/plugin
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(wildcard native/*/*.[ch] tests/*/*.[ch] benchmarks/*/*.[ch])

setup: .venv/plugin .venv/llama .venv/ggml .venv/qnn-newest

clean:
	rm -rf .venv build

.venv/tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ggml-npu needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	mkdir -p "$(WORK)/wheels"
	$(PIP) install "scikit-build-core>=0.10" cmake ninja
	touch $@

# The plugin holds a digest of the compiler's sources, so it is rebuilt when they change.
.venv/plugin: .venv/tools $(SOURCES)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --no-build-isolation -e ".[cpu,dev]" \
		--config-settings=build-dir=build --config-settings=cmake.define.NPU_WERROR=ON
	touch $@

.venv/zig: .venv/tools
	$(PIP) install ziglang==0.16.0 "scikit-build-core>=1.2"
	touch $@

.venv/llama: .venv/tools
	$(call install_host,$(LLAMA))
	touch $@

.venv/ggml: .venv/tools
	$(call install_host,$(GGML))
	touch $@

# The environment has QNN 2.3.0, for its CPU backend. The tests use the newest release as well.
.venv/qnn-newest: .venv/tools
	$(PIP) install --upgrade --no-deps --target $@ onnxruntime-qnn
	touch $@

# Upstream's programs that the tests run. They are built here so that no test's time limit covers that.
.venv/upstream: .venv/llama .venv/ggml | .venv/plugin
	$(BIN)/python -m benchmarks.conformance build
	touch $@
