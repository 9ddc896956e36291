PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: demo test test-all test-slow lint bench

demo: $(VENV)/.demo
	$(BIN)/calibrant demo

test: $(VENV)/.test
	$(PYTEST) -m 'not slow' --dist loadfile

test-slow: $(VENV)/.test
	$(PYTEST) -m slow --dist worksteal

test-all: test test-slow

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/pip install --quiet -e '.[bench]'
	for name in kernel slices metrics reference ngram calibrate training files streaming; do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[demo]'
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet -e '.[torch,hf,cluster,demo,test,lint]'
	touch $@
