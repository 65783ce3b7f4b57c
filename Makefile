PYTHON ?= python3
BIN := .venv/bin
IN_PARALLEL := -n 2 --dist loadfile --no-loadscope-reorder

# Python and torch: the oldest that are supported, and the newest.
MATRIX ?= 3.10-2.11 3.12-2.16
MATRIX_DIR ?= .venv/matrix

.PHONY: demo quick test on-device sweep gpu matrix lab lint bench setup

demo: setup
	$(BIN)/ampexplore demo

# A few tests of each file. See tests/quick.py.
quick: setup
	$(BIN)/pytest --quick $(IN_PARALLEL)

test: setup
	$(BIN)/pytest $(IN_PARALLEL)

# The part of `make test` that runs on the virtual GPU, with pytest's own output.
ON_DEVICE ?= tests/on_device
on-device: setup
	PYTHONPATH=tests/virtual_gpu/startup:.:tests $(BIN)/pytest $(ON_DEVICE) $(PYTEST_FLAGS)

# Pretrained models, training libraries, and all of torch's OpInfo.
sweep: .venv/.installed-for-sweep
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# Runs in $(PYTHON) as it is: nothing is installed or downloaded. See docs/internals/gpu-tests.md.
DEVICE ?= cuda
gpu:
	PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m gpu --device $(DEVICE) $(GPU_FLAGS)

# `make test` on other versions of torch. Each is a download of several GB.
matrix: $(MATRIX:%=matrix-%)

matrix-%: $(MATRIX_DIR)/%/.installed
	$(MATRIX_DIR)/$*/bin/python -m pytest $(IN_PARALLEL) $(PYTEST_FLAGS)

.PRECIOUS: $(MATRIX_DIR)/%/.installed
$(MATRIX_DIR)/%/.installed: pyproject.toml | setup
	$(BIN)/uv venv --quiet --allow-existing --python $(word 1,$(subst -, ,$*)) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "torch==$(word 2,$(subst -, ,$*)).*" -e ".[dev]"
	touch $@

lab: setup
	$(BIN)/jupyter lab notebooks

lint: setup node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm run --silent lint

node_modules/.installed: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

bench: setup
	$(BIN)/python -m benchmarks

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[dev]"
	touch $@

.venv/.installed-for-sweep: .venv/.installed
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[sweep]"
	touch $@
