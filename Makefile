PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep lab lint bench setup

demo: setup
	$(BIN)/ampexplore demo

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

# Pretrained models and all of torch's OpInfo.
sweep: setup
	$(BIN)/pytest -n 2 -m slow

lab: setup
	$(BIN)/jupyter lab notebooks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
