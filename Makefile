# Python 3.12 comes first: 3.11 is held to JAX 0.10, which runs convolutional kernels more slowly.
CANDIDATES := python3.12 $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.12*/bin/python) python3
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench bench-finite

demo: $(VENV)/installed
	$(BIN)/nnkernels compare

test: $(VENV)/installed-dev .peer/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -q

test-all: $(VENV)/installed-dev .peer/installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -q -m ''

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-dev .peer/installed
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-finite: $(VENV)/installed-dev .peer/installed .venv-peer/installed
	$(BIN)/python -m benchmarks.finite .venv-peer/bin/python $(ARGS)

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
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet jax==0.4.30 jaxlib==0.4.30 frozendict 'numpy<2.1' 'scipy<1.14'
	touch $@
