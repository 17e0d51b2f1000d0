PYTHON ?= python3
JOBS ?= 8
BIN := .venv/bin
# The sandboxes' servers collect garbage less often, which saves CPU and costs memory.
GO := GOGC=300
PYTEST := $(GO) $(BIN)/pytest -q $(SELECT)
LANES := test-sources test-rest test-engine-1 test-engine-2 test-lifecycle test-fleet test-safety
FLEET := tests/controller tests/ui tests/install tests/fleet tests/cli/test_fleet.py tests/cli/test_project.py
# These two need the Cluster API CRDs, which their lane has installed already.
LIFECYCLE := tests/chaos tests/lifecycle $(addprefix tests/safety/,test_moving.py test_cluster_definitions.py)
# The lanes of `make test-long`. Together they take too long for CI, which names some of them.
LONG_LANES ?= $(LANES) test-argocd
# Each is KUBERNETES-HELM. `make test` runs on 1.34.3-4.
VERSIONS ?= 1.29-3.19 1.31-4 1.34.3-3.19
CORE := tests/kube/test_real_server.py tests/sources/helm/test_on_cluster.py \
	$(addprefix tests/engine/test_,$(addsuffix .py,updates repairs prune hooks))
AT_ONCE := --jobs=$(JOBS) --keep-going --output-sync --no-print-directory

.PHONY: demo test test-long $(LANES) test-argocd test-versions conformance lint compiled docs bench chaos constraints clean

demo: compiled
	$(BIN)/flotil demo

# The tests run in lanes, JOBS at a time, each with a sandbox of its own.
test: compiled
	$(MAKE) $(AT_ONCE) $(LANES) lint

test-long: compiled
	$(MAKE) $(AT_ONCE) $(LONG_LANES) SELECT='-m long'

test-engine-1: .venv/installed
	$(PYTEST) -o flotil_clusters=2 tests/engine --ignore-glob='*/test_[p-z]*.py'

test-engine-2: .venv/installed
	$(PYTEST) -o flotil_clusters=1 tests/engine/test_[p-z]*.py

test-lifecycle: .venv/installed
	$(PYTEST) $(LIFECYCLE)

test-fleet: .venv/installed
	$(PYTEST) $(FLEET)

test-safety: .venv/installed
	$(PYTEST) tests/safety $(addprefix --ignore=,$(filter tests/safety/%,$(LIFECYCLE)))

test-sources: .venv/installed
	$(PYTEST) -o flotil_clusters=2 tests/sources

test-rest: .venv/installed
	$(PYTEST) -o flotil_clusters=2 $(addprefix --ignore=,tests/argocd/real tests/engine tests/safety tests/sources $(LIFECYCLE) $(FLEET))

# The real Argo CD runs in a network namespace that has only loopback.
test-argocd: .venv/installed
	$(GO) $(BIN)/python -m tests.argocd.isolate -q -m long -o flotil_clusters=2 tests/argocd/real

test-versions: compiled
	$(MAKE) $(AT_ONCE) $(addprefix test-on-,$(VERSIONS))

test-on-%: .venv/installed
	FLOTIL_SANDBOX_KUBERNETES_VERSION=$(word 1,$(subst -, ,$*)) \
	FLOTIL_SANDBOX_HELM_VERSION=$(word 2,$(subst -, ,$*)) \
	$(PYTEST) -o flotil_clusters=1 $(CORE)

# Compares flotil with Helm on the charts in the folder CHARTS, or on those that ONLY names.
conformance: compiled
	$(if $(CHARTS),,$(error Name a folder of charts, as in `make conformance CHARTS=../charts`))
	$(GO) $(BIN)/python -m tests.conformance "$(CHARTS)" $(ONLY)

# As installing a wheel does. Under PYTHONDONTWRITEBYTECODE, every process would do it again.
compiled: .venv/installed
	$(BIN)/python -m compileall -q src

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference for flags and fields, and the schemas. A test fails if one is out of date.
docs: .venv/installed
	$(BIN)/python docs/generate.py
	for kind in bundle fleet project; do $(BIN)/flotil schema $$kind > docs/$$kind.schema.json; done

bench: compiled
	$(BIN)/python -m bench

chaos: compiled
	$(GO) $(BIN)/python -m tests.chaos

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin whatever the environment holds now.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude flotil --exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf .venv dist
