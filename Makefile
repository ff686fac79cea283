# Python 3.12 comes first: 3.11 is held to JAX 0.10, which runs convolutional kernels more slowly.
CANDIDATES := python3.12 $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.12*/bin/python) python3
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '' 2>/dev/null && echo $$p && break; done)
GP_PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench bench-finite bench-gp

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
	$(if $(ARGS),,$(MAKE) bench-gp)

bench-gp: $(VENV)/installed-dev .venv-gp/installed
	$(BIN)/python -m benchmarks.gp .venv-gp/bin/python $(ARGS)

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

# GPJax needs an older JAX than ours.
.venv-gp/installed:
	$(GP_PYTHON) -m venv .venv-gp
	.venv-gp/bin/pip install --quiet torch==2.13.0 gpytorch==1.16 gpjax==1.0.0
	touch $@
