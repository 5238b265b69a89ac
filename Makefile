PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
SEED ?= 0
# verl, and what its trainer imports without declaring it.
VERL := verl==0.9.1 cachetools fastapi pillow uvicorn

.PHONY: demo test test-verl lint bench

demo: $(VENV)/.train
	$(BIN)/rlkern train t2t-grpo --seed $(SEED)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# verl pins an older transformers, so it gets an environment of its own.
test-verl:
	$(PYTHON) -m venv $(VENV)-verl
	RLKERN_CUDA=0 $(VENV)-verl/bin/python -m pip install $(PIP_ARGS) . $(VERL) math-verify pytest hypothesis
	$(VENV)-verl/bin/python -c 'import verl'
	$(VENV)-verl/bin/pytest tests/verl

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
