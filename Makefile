PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# TORCH_INDEX=URL takes torch from that index, such as PyTorch's own for the CPU.
# TORCH='torch==2.11.*' takes another release than the pinned one, with the libraries that it pins itself.
TORCH_INDEX ?=
TORCH ?=
CONSTRAINTS := $(if $(TORCH),$(VENV)/constraints.txt,constraints.txt)
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
# One thread each, or the workers' idle threads spin on each other's cores.
# Bytecode is kept, or each of the many processes that tests start would compile the package again.
PARALLEL_TESTS := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2
READY := $(VENV)/.installed
BENCH := $(if $(findstring cuda,$(ARGS)),bench-cuda,bench)

.DEFAULT_GOAL := help
.PHONY: help install run test lint smoke test-cuda test-gpu test-matrix test-sanitizers test-exhaustive test-all bench bench-stiff

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(READY) ## Make .venv, with the package and its development tools at pinned versions

run: $(READY) ## Train the orbit experiment; ARGS="seed=1" adds overrides
	$(BIN)/node-train +experiment=orbit $(ARGS)

test: $(READY) ## Run the test suite
	$(PARALLEL_TESTS) -m "not exhaustive and not cuda" $(ARGS)

lint: $(READY) ## Check style, formatting, types and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

smoke: $(READY) ## Run every built-in experiment for a few steps, and check its outputs
	$(BIN)/python -m pytest tests/test_smoke.py $(ARGS)

test-cuda: $(READY) ## Build the CUDA kernels with NVRTC, and run them on an emulator
	$(PARALLEL_TESTS) tests/cuda -m "cuda and not exhaustive" $(ARGS)

test-gpu: $(READY) ## Run the tests that need a real CUDA or MPS device, the CUDA kernel's among them
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-matrix: $(READY) ## Check gradients for every solver, sensitivity, event and engine
	$(PARALLEL_TESTS) tests/engines/test_gradient_matrix.py $(ARGS)

test-sanitizers: $(READY) ## Run the C under AddressSanitizer and UndefinedBehaviorSanitizer
	$(PARALLEL_TESTS) -m sanitizers $(ARGS)

test-exhaustive: $(READY) ## Run the other tests that are too slow for `make test`
	$(PARALLEL_TESTS) -m "exhaustive and not sanitizers" $(ARGS)

test-all: $(READY) ## Run every test, with the whole matrix, the sanitizers and other compilers
	$(PARALLEL_TESTS) -m "not cuda" $(ARGS)
	$(PARALLEL_TESTS) -m cuda $(ARGS)

bench: $(VENV)/.$(BENCH) ## Time training steps beside other libraries, which it installs; ARGS=--device=cuda for a GPU
	$(BIN)/python -m benchmarks.steps $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.stiff_line && $(BIN)/python -m benchmarks.dropin)

bench-stiff: $(READY) ## Time large stiff solves beside SciPy's BDF; ARGS="line:1000 plane:32" picks some
	$(BIN)/python -m benchmarks.stiff_line $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/constraints.txt: constraints.txt | $(BIN)/python
	grep -E -v '^(torch|cuda-.*|nvidia-.*|setuptools)==' $< > $@

$(READY): pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(if $(TORCH_INDEX),$(INSTALL) --no-deps --index-url '$(TORCH_INDEX)' '$(or $(TORCH),torch)')
	$(INSTALL) --editable ".[dev]" $(if $(TORCH),'$(TORCH)')
	@touch $@

$(VENV)/.$(BENCH): $(READY)
	$(INSTALL) --editable ".[$(BENCH)]"
	@touch $@
