# Each target sets up what it needs in .venv. `make serve ARGS="--port 9000"` passes arguments on.
PYTHON ?= python3
# KServe, MLServer and PyTriton do not support the Python that normserve needs.
PEER_PYTHON ?= $(shell for name in python3.12 python3.11; do \
	$$name -c '' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# The lock file pins versions, and pyproject.toml says which packages are needed.
INSTALL := $(PIP) install --constraint requirements.lock
WHEELS_ONLY := --only-binary :all:
DEV := --editable '.[dask,onnx,pandas,postgres,sklearn,tracing]' --group dev
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 14))'

.PHONY: serve test-unit test test-install torch soak fuzz check format bench openapi wheel lock

serve: $(VENV)/.runtime
	$(BIN)/normserve serve $(ARGS)

# The tests that start no process. ARGS="-m service" selects another tier of `make test`.
test-unit: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=2 --dist=worksteal -m unit $(ARGS)

test: $(VENV)/.dev $(VENV)/node/.ready $(if $(PEER_PYTHON),$(VENV)/peers/clients/.ready)
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# Installs the last commit from its git URL, without the lock file, and uses it as a new user does.
test-install: $(VENV)/.dev
	$(BIN)/python -m pytest tests/project/plain_install.py $(ARGS)

# torch takes several GB, so its tests are skipped until this has installed it.
torch: $(VENV)/.dev
	$(INSTALL) $(WHEELS_ONLY) --group torch

# The long versions of the tests in tests/faults.
soak: $(VENV)/.dev
	NORMSERVE_SOAK=1 $(BIN)/python -m pytest --timeout=3600 tests/faults $(ARGS)

# Ten minutes for each parser, or for those that ARGS names.
fuzz: $(VENV)/.dev
	$(INSTALL) --group fuzz
	$(BIN)/python -m tests.fuzz 600 $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(VENV)/.dev $(foreach peer,granian mlserver mosec pytriton seasons,$(VENV)/peers/$(peer)/.ready)
	$(INSTALL) --group bench
	$(BIN)/python -m benchmarks $(ARGS)

openapi: $(VENV)/.runtime
	$(BIN)/normserve openapi > openapi/openapi.json

wheel: $(VENV)/.dev
	$(BIN)/python -m build --wheel --no-isolation
	$(BIN)/python -m build --wheel --no-isolation --outdir dist client

# Resolves everything afresh, to the newest versions. Use the Python of .python-version.
lock:
	$(PYTHON) -m venv --clear $(VENV)
	$(PIP) install $(DEV) --group bench --group fuzz --group torch
	$(BIN)/python -m pip freeze --exclude-editable > requirements.lock

# An environment of an unsupported Python is replaced.
$(VENV)/.runtime: pyproject.toml requirements.lock
	@$(PYTHON) $(IS_SUPPORTED) || \
		{ echo "normserve needs Python 3.14 or later. Name one with: make PYTHON=python3.14"; exit 1; }
	@echo "Setting up $(VENV). The first time takes a minute."
	@$(BIN)/python $(IS_SUPPORTED) 2>/dev/null || $(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) $(WHEELS_ONLY) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(INSTALL) $(WHEELS_ONLY) $(DEV)
	touch $@

# Other tools, whose dependencies clash with ours, each get an environment of their own.
peer_python = $(if $(filter clients mlserver pytriton,$*),$(PEER_PYTHON),$(BIN)/python)
$(VENV)/peers/%/.ready: peers/%.txt | $(VENV)/.runtime
	$(or $(peer_python),$(error $* needs Python 3.12 or 3.11 as PEER_PYTHON)) \
		-m venv --clear --without-pip $(@D)
	$(PIP) --python $(@D)/bin/python install --no-deps --requirement $<
	touch $@

# For the JavaScript example. Without npm, its test is skipped.
$(VENV)/node/.ready: peers/node.txt | $(VENV)/.runtime
	if command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --no-package-lock --prefix $(@D) $$(cat $<) && touch $@; \
	fi
