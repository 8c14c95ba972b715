PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint bench

demo: .venv/.installed
	$(BIN)/python -m featstats_pl fit --config configs/stats.yaml

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 $(PYTEST_ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No GPU is visible. make test simulates one.")'
	$(BIN)/python -m pytest tests/test_gpu.py $(PYTEST_ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@ .venv/.installed
