PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
SEED ?= 0

.PHONY: demo test lint bench

demo: $(VENV)/.train
	$(BIN)/rlkern train t2t-grpo --seed $(SEED)

test: $(VENV)/.dev
	$(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest benchmarks --benchmark-columns=median,min,rounds --benchmark-sort=mean

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. An editable install builds the extensions in place.
$(VENV)/.%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_ARGS) --editable '.[$*]'
	touch $@
