PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/nearone demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

bench: setup
	$(BIN)/python -m benchmarks $(ONLY)
