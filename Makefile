PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DETECTRON2 := .venv-detectron2
TWO_NODES := tests/cluster/test_network.py tests/cluster/test_slurm.py

.PHONY: install demo test test-real test-cluster test-package test-detectron2 test-browser test-gpu gpu lint
.PHONY: test-two-nodes test-one-node

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/m3p demo --out out/demo

test: $(INSTALLED)
	$(BIN)/pytest

# The markers in pyproject.toml say what each of these needs.
test-real test-package test-browser test-gpu: test-%: $(INSTALLED)
	$(BIN)/pytest -m $*

# The tests on two nodes mostly wait, so the others run beside them.
test-cluster: $(INSTALLED)
	$(MAKE) --jobs 2 --output-sync test-two-nodes test-one-node

test-two-nodes: $(INSTALLED)
	$(BIN)/pytest -m cluster $(TWO_NODES)

test-one-node: $(INSTALLED)
	$(BIN)/pytest -m cluster $(addprefix --ignore=,$(TWO_NODES))

$(DETECTRON2)/.installed: pyproject.toml
	micromamba create --yes --quiet --prefix ./$(DETECTRON2) --override-channels --channel conda-forge \
		python=3.12 'detectron2=0.6=cpu*' pytorch=2.10 'setuptools<82' pip
	$(DETECTRON2)/bin/pip install --no-compile --editable . pytest
	touch $@

test-detectron2: $(DETECTRON2)/.installed
	$(DETECTRON2)/bin/pytest -m detectron2 tests/ingest/test_rcnn.py

gpu: test-gpu
	$(BIN)/python tools/gpu_check.py --json out/gpu.json

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
