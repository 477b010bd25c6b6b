PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

RELEASED ?= ../shared/released

.PHONY: setup demo pages lint released test test-all test-gpu bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[faces,heic,onnx,parquet,transformers,wandb,mlflow,dev]'
	touch $@

demo: setup
	$(BIN)/python -m projects.classification.main --config=demo

pages: setup
	$(BIN)/python -m tests.key_tables > docs/keys.md
	$(BIN)/python -m tests.api_page > docs/api.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What earlier releases promised, where their record is at hand.
released: setup
ifneq ($(wildcard $(RELEASED)/check.py),)
	export OMP_NUM_THREADS=1; $(BIN)/python $(RELEASED)/check.py surface & surface=$$!; \
	$(BIN)/python $(RELEASED)/check.py runs; runs=$$?; wait $$surface && exit $$runs
else
	@echo "Skipping the release checks: there is no $(RELEASED)."
endif

test: lint released
	$(PYTEST) -m 'not thorough'

test-all: lint released
	MUTATIONS=150 $(PYTEST)

test-gpu: setup
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU.")'
	$(PYTEST) tests/gpu
	$(BIN)/python -m tests.benchmarks.gpu

bench: setup
	$(BIN)/python -m tests.benchmarks
