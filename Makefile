PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
comma := ,
SOURCE_FOLDERS := $(shell find common configs data_prep launch trainer -type d -not -name __pycache__)

.PHONY: demo test test-quick lint wheel-check benchmark soak gpu-check

demo: $(VENV)/installed-demo
	$(BIN)/longtail demo

TOOLS := $(VENV)/installed-$(subst $(comma),+,$(EXTRAS))

test: $(TOOLS)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --durations 20

# Leaves out the tests that start processes or daemons, or train many whole runs.
test-quick: $(TOOLS)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not processes and not slow"

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

wheel-check: $(TOOLS)
	bash .ci/check-wheel $(abspath $(BIN))/python

# PHOTOS: class folders of real JPEGs. CIFAR: class folders of 32-pixel images.
benchmark: $(TOOLS)
	$(BIN)/python -m tests.benchmarks.loaders "$(PHOTOS)" "$(CIFAR)"
	$(BIN)/python -m tests.benchmarks.speed "$(PHOTOS)" "$(CIFAR)"
	$(BIN)/python -m tests.benchmarks.checkpoints
	$(BIN)/python -m tests.benchmarks.remote_sets "$(PHOTOS)"

soak: $(TOOLS)
	$(BIN)/python -m tests.soak

# Runs `longtail check` from this folder without installing it. PYTHON must have the core dependencies.
gpu-check:
	mkdir -p build/linked/longtail build/linked/longtail.dist-info
	for part in common configs data_prep launch trainer launch/api/*.py; do ln -sf "$(CURDIR)/$$part" build/linked/longtail/; done
	sed -n 's/^version = "\(.*\)"/Name: longtail\nVersion: \1/p' pyproject.toml >build/linked/longtail.dist-info/METADATA
	PYTHONPATH="$(CURDIR)/build/linked:$$PYTHONPATH" $(PYTHON) -m longtail.launch.cli check $(if $(DATA),--data "$(DATA)") $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }
	$(BIN)/python -m pip install --quiet --upgrade pip

# A strict editable install lets mypy follow the imports. It links each file, so a changed folder needs it again.
$(VENV)/installed-%: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$(subst +,$(comma),$*)]" --config-settings editable_mode=strict
	touch $@
