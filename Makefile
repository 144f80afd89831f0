# `make train` and `make test` each set up what they need. Pass flags like this: make train FLAGS="--data photos"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint chromium npm

train: .venv/.core
	$(BIN)/accelerate launch train.py $(FLAGS)

test: .venv/.dev node_modules/.installed chromium
	$(BIN)/python -m compileall -q ddpm_trainer # the tests launch about a hundred processes
	$(BIN)/pytest -n 2 --dist worksteal $(FLAGS)

lint: .venv/.dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.core

node_modules/.installed: package.json | npm
	npm install --no-package-lock --ignore-scripts --no-audit --no-fund
	touch $@

# The pages' tests need these two programs. Only root can install them, so anyone else is told to.
chromium npm:
	@command -v $@ >/dev/null || { apt-get update -q && apt-get install -qy --no-install-recommends $@; } \
		|| { echo "The tests need $@ on the PATH. Install it, and run this again."; exit 1; }
