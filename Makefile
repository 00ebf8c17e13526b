PYTHON ?= python3
BIN := .venv/bin
FLOORS ?= .venv-floors

.PHONY: install demo test test-device test-floors lint

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[cpu,dev]"
	touch $@

# The untrained preset answers from this project's own manual. `emdr2 demo` shows a training run.
demo: install
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && \
	$(BIN)/emdr2 index --passages docs --output-dir $$folder && \
	$(BIN)/emdr2 ask $$folder "Which address does the server listen on?" \
	    "Can several threads share a model?" "How do I resume a run?" "How much does a licence cost?"

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The tests of a GPU, on a simulated device that refuses tensors of the CPU as CUDA does.
test-device: install
	$(BIN)/python -m pytest -n 2 --gpu-rehearsal tests/gpu

# The suite with the lowest version of each dependency that setup.cfg admits.
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	sed -n 's/^ *\([A-Za-z0-9_-]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet -c $(FLOORS)/floors.txt -e ".[cpu,dev]"
	$(FLOORS)/bin/python -m pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
