PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := constraints/dev.txt pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
SEED ?= 0
# verl, what its trainer imports without declaring it, and what tests/verl needs.
VERL := verl==0.9.1 torch==2.13.0 cachetools fastapi pillow uvicorn math-verify hypothesis pytest
BUILD := pybind11 setuptools
# Every version, the build's included, comes from constraints/.
INSTALL := -m pip install $(PIP_ARGS) --constraint

.PHONY: demo test test-verl lint bench lock

demo: $(VENV)/.train
	$(BIN)/rlkern train t2t-grpo --seed $(SEED)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# verl pins an older transformers, so it gets an environment of its own.
$(VENV)-verl/.libraries: constraints/verl.txt
	$(PYTHON) -m venv $(VENV)-verl
	$(VENV)-verl/bin/python $(INSTALL) constraints/verl.txt --no-compile $(BUILD) $(VERL)
	touch $@

test-verl: $(VENV)-verl/.libraries
	RLKERN_CUDA=0 $(VENV)-verl/bin/python -m pip install --no-build-isolation --no-deps .
	$(VENV)-verl/bin/python -c 'import verl'
	$(VENV)-verl/bin/pytest tests/verl

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest benchmarks --benchmark-columns=median,min,rounds --benchmark-sort=mean

lock: | $(BIN)/python
	$(BIN)/python constraints/resolve.py constraints/dev.txt $(BUILD) '.[dev]'
	$(BIN)/python constraints/resolve.py constraints/verl.txt $(BUILD) $(VERL)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. An editable install builds the extensions in place.
$(VENV)/.%: $(SOURCES) | $(BIN)/python
	$(BIN)/python $(INSTALL) constraints/dev.txt $(BUILD)
	$(BIN)/python $(INSTALL) constraints/dev.txt --no-build-isolation --editable '.[$*]'
	touch $@
