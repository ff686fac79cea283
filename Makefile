PYTHON ?= python3
# JAX 0.4.30, which `bench-finite` and `recorded` give to the peer, has no build for a later Python.
PEER_PYTHON ?= $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.12*/bin/python) python3.12)
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_TESTS := $(patsubst %,tests/test_%.py,activations engine hard_cases layers nt oracle stax structured)

.PHONY: demo test test-all results site lint bench bench-baselines bench-drop-in bench-finite bench-gp bench-product bench-scale recorded

demo: $(VENV)/installed
	$(BIN)/nnkernels compare

# Most of the tests' time goes to XLA's compiler.
test: export XLA_FLAGS += --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true
test: $(VENV)/installed-dev .peer/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -q

test-all: $(VENV)/installed-dev .peer/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -q -m ''
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -q -m '' --fused $(KERNEL_TESTS)

results: $(VENV)/installed
	$(BIN)/python -m experiments.gallery $(ARGS)

site: | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[site]'
	$(BIN)/python docs/gather.py
	$(BIN)/mkdocs build --strict --quiet

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-dev .peer/installed
	$(BIN)/python -m benchmarks.kernels $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-product bench-scale bench-drop-in bench-gp bench-baselines)

bench-scale: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.scale

bench-product: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.product $(ARGS)

bench-drop-in: $(VENV)/installed-dev .peer/installed
	$(BIN)/python -m benchmarks.drop_in

bench-baselines: $(VENV)/installed-dev .venv-gp/installed
	$(BIN)/python -m benchmarks.baselines .venv-gp/bin/python $(ARGS)

bench-gp: $(VENV)/installed-dev .venv-gp/installed
	$(BIN)/python -m benchmarks.gp .venv-gp/bin/python $(ARGS)

bench-finite: $(VENV)/installed-dev .peer/installed .venv-peer/installed
	$(BIN)/python -m benchmarks.finite .venv-peer/bin/python $(ARGS)

recorded: .peer/installed .venv-peer/installed
	.venv-peer/bin/python -m tests.recorded_programs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed

# The oracle gets a folder of its own, and no dependencies: it would pull in TensorFlow, and its
# top-level `tests` package would shadow ours.
.peer/installed: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --upgrade --target .peer neural-tangents==0.6.5
	touch $@

# The peer's empirical and Monte Carlo kernels run only on an old JAX.
.venv-peer/installed:
	$(PEER_PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet jax==0.4.30 jaxlib==0.4.30 frozendict 'numpy<2.1' 'scipy<1.14'
	touch $@

# PyTorch takes gigabytes, which the tests do not need.
.venv-gp/installed:
	$(PYTHON) -m venv .venv-gp
	.venv-gp/bin/pip install --quiet torch==2.16.0 gpytorch==1.16 gpjax==1.5.0
	touch $@
