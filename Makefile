PYTHON ?= python3
MAMBA ?= micromamba
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)

.PHONY: convert test test-slow ops sweep snapshot schemas lint install vulkan qemu

# Flags go in ARGS: make convert ARGS="--config configs/zoo.yaml --workers 2"
convert: $(INSTALLED)
	$(BIN)/luigi --module pipelines ConvertAll $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[writers]'
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

ops: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m slow tests/lowering $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

# To compare two commits: ARGS="old.json --code ../other-checkout", then ARGS="new.json --against old.json"
snapshot: $(INSTALLED)
	$(BIN)/python -m benchmarks.snapshot $(ARGS)

schemas: $(INSTALLED)
	$(BIN)/python -m pipelines.schemas

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# Mesa's software driver for Vulkan, on which `deploy: vgf` runs its files. MAMBA may also be mamba or conda.
vulkan: $(VENV)/vulkan

$(VENV)/vulkan: | $(INSTALLED)
	@command -v $(MAMBA) >/dev/null || { echo "Mesa comes from conda-forge: install micromamba, or set MAMBA."; exit 1; }
	$(MAMBA) create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge mesa-lavapipe libvulkan-loader

# IREE's runner for Arm, with which `deploy: iree-aarch64` runs its files under qemu-user.
qemu: $(VENV)/iree-aarch64

$(VENV)/iree-aarch64: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 --target $@ \
	  $(shell grep -o 'iree-base-runtime==[0-9.]*' pyproject.toml)

# On Linux, PyPI's torch brings several GB of CUDA libraries that nothing here uses. So take a CPU build from where pip
# is set up to look, or else from PyTorch's own index, and PyPI's only when neither has one.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
ifeq ($(shell uname -s),Linux)
	$(BIN)/pip install --quiet '$(TORCH)+cpu' 2>/dev/null \
	  || $(BIN)/pip install --quiet --retries 1 --no-deps --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' \
	  || echo "No CPU build of torch was found, so PyPI's is used."
endif
	$(BIN)/pip install --quiet --editable '.[iree,litert,npu,timm,vulkan,dev]'
	$(BIN)/python -P compiler/torchvision_ops.py
	touch $@
