PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo ui test lint docs install

demo: install
	$(BIN)/hpc demo

ui: install
	DAGSTER_HOME="$(CURDIR)/dagster_home" $(BIN)/dagster dev -w workspace.yaml

# One thread each, since the test processes already share the cores. Reordered by their number of
# tests, the files would leave the demo to run last, and alone.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate.py

install: .venv/installed

# pip would compile on one core. A few of the dependencies' files are not meant to compile.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	-$(BIN)/python -m compileall -qq -j0 -x '/tests?/' .venv/lib hpc_assets
	touch $@
