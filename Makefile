PYTHON ?= python3
JOBS ?= 4
BIN := .venv/bin
# The sandboxes' servers collect garbage half as often, which saves CPU and costs memory.
PYTEST := GOGC=200 $(BIN)/pytest -q
LANES := test-engine test-lifecycle test-controller test-rest

.PHONY: demo test test-full $(LANES) lint compiled bench chaos constraints clean

demo: compiled
	$(BIN)/flotil demo

# The tests run in lanes, JOBS at a time, each with a sandbox of its own.
test: compiled
	$(MAKE) --jobs=$(JOBS) --keep-going --output-sync --no-print-directory $(LANES) lint

test-full:
	PYTEST_ADDOPTS=--full $(MAKE) --no-print-directory test

test-engine: .venv/installed
	$(PYTEST) tests/engine -o flotil_clusters=2

test-lifecycle: .venv/installed
	$(PYTEST) tests/lifecycle

test-controller: .venv/installed
	$(PYTEST) tests/controller tests/install tests/fleet tests/chaos

test-rest: .venv/installed
	$(PYTEST) $(addprefix --ignore=tests/,engine lifecycle controller install fleet chaos)

# As installing a wheel does. Under PYTHONDONTWRITEBYTECODE, every process would do it again.
compiled: .venv/installed
	$(BIN)/python -m compileall -q src

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: compiled
	$(BIN)/python -m bench

chaos: compiled
	$(BIN)/python -m tests.chaos

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin whatever the environment holds now.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude flotil --exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf .venv dist
