PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*.*)

.PHONY: demo test lint benchmark

demo: .venv/.installed
	$(BIN)/tensorsmith inspect examples/sample.pt
	$(BIN)/tensorsmith convert examples/sample.pt build/sample.safetensors --root model --dtype bfloat16 --force

test: .venv/.installed-dev
	$(BIN)/pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
