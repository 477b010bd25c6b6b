PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo lint test bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[onnx,dev]'
	touch $@

demo: setup
	$(BIN)/python -m projects.classification.main --config=demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

bench: setup
	$(BIN)/python -m tests.benchmarks
