# `make train` and `make test` each set up what they need in .venv. Pass flags like this: make train FLAGS="--data photos"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/.core
	$(BIN)/accelerate launch train.py $(FLAGS)

test: .venv/.dev
	$(BIN)/python -m compileall -q ddpm_trainer # the tests launch about a hundred processes
	$(BIN)/pytest -n 2 --dist worksteal $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.core
