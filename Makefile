# Needs Python 3.11 to 3.13, and make. Everything is installed under this folder.
PYTHON ?= python3
VENV ?= .venv
STACK ?= executorch-main
TESTS ?=

SHELL := bash
BIN := $(VENV)/bin
PACKAGES := . plugins/arm plugins/samsung plugins/qualcomm plugins/openvino

# Qualcomm's HTP compiler and emulator exist for x86-64 Linux only. Their licence forbids
# redistribution, so they are fetched for tests and never become a dependency.
ifeq ($(shell uname -sm),Linux x86_64)
QNN := $(abspath .qnn)
QNN_READY := .qnn/lib
WITH_QNN := QNN_SDK_ROOT="$(QNN)" LD_LIBRARY_PATH="$(QNN)/lib/x86_64-linux-clang:$$LD_LIBRARY_PATH"
endif

.PHONY: demo test test-quick test-1.5.1 test-vgf lint docs bench setup

demo: $(VENV)/ready
	$(BIN)/python examples/demo.py

test: $(VENV)/ready $(QNN_READY)
	$(WITH_QNN) $(BIN)/python -m pytest -q -n 2 --dist worksteal $(TESTS)

# The host's core, and the passes that need no vendor's compiler.
QUICK := $(addprefix tests/,contracts data engine reporting search toolchain verification \
	planning/test_{mistakes,parts,planning}.py project/test_structure.py \
	running/test_{foreign,protection,reproducers,running}.py calibration/test_statistics.py \
	passes/test_{fold,hoist,remove,restated,split}*.py)

test-quick:
	$(MAKE) test TESTS="$(QUICK)"

# The host, the tables of internals, and each vendor's basic rewrite, on the older ExecuTorch.
OLDER := $(addprefix tests/,contracts planning/test_planning.py verification/test_verification.py \
	running/test_{running,reproducers,seams}.py lowering/test_{lowering,lowered}.py \
	api/test_partitioners.py passes/test_remove_redundant_ops.py) \
	plugins/arm/tests/passes/test_sum_keepdim.py plugins/samsung/tests/test_fuse_conv_activation.py \
	plugins/qualcomm/tests/passes/test_recompose_pixel_unshuffle.py

test-1.5.1:
	$(MAKE) test VENV=.venv-1.5.1 TESTS="-m 'not main_version' $(or $(TESTS),$(OLDER))" STACK=executorch-older

# `make test` has these too where the system has a Vulkan driver. This brings one, with micromamba.
test-vgf: .vulkan
	VK_DRIVER_FILES="$(CURDIR)/.vulkan/share/vulkan/icd.d/lvp_icd.$$(uname -m).json" \
	LD_LIBRARY_PATH="$(CURDIR)/.vulkan/lib" $(MAKE) test TESTS=plugins/arm/tests/toolchain/test_vgf.py

.vulkan:
	micromamba create -q -y -p "$(CURDIR)/$@" -c conda-forge mesa-lavapipe=26.2.3 libvulkan-loader=1.4.357.0

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The site is build/site/index.html.
docs: $(VENV)/ready
	$(BIN)/python -m docs.generate
	rm -rf build/pages && mkdir -p build/pages
	tar -c *.md LICENSE docs/*.md docs/images {plugins,examples}/*/README.md | tar -x -C build/pages
	$(BIN)/zensical build --strict --clean

# make bench NAME=ethos_u ARGS="--models vit"
bench: $(VENV)/ready $(QNN_READY)
	$(WITH_QNN) $(BIN)/python -m benchmarks.$(NAME) $(ARGS)

setup: $(VENV)/ready

$(VENV)/ready: $(addsuffix /pyproject.toml,$(PACKAGES))
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --group dev \
		--group $(STACK) $(addprefix --editable ,$(PACKAGES))
	touch $@

.qnn/lib: | $(VENV)/ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .qnn onnxruntime-qnn==2.7.0
	mkdir -p $@ && ln -s ../onnxruntime_qnn $@/x86_64-linux-clang
