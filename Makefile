PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable

.PHONY: setup demo test bench gpu

setup: .venv/has-nearone

.venv/has-nearone: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/has-dev: .venv/has-nearone
	$(INSTALL) ".[dev]"
	touch $@

demo: setup
	$(BIN)/nearone demo

test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadgroup

bench: .venv/has-dev
	$(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/has-dev
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python -m benchmarks gpu
