PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions that RAPIDS pins, laid over the environment for a second run of the tests.
RAPIDS := $(VENV)/rapids-pins
RAPIDS_PINS := dask==2026.7.1 distributed==2026.7.1 'pandas>=3.0,<3.1'

.PHONY: demo demo-hdfs test test-rapids lint bench clean

demo: $(VENV)/.installed
	@$(BIN)/python -m flows.demo

demo-hdfs: $(VENV)/.installed
	@$(BIN)/python -m tests.hdfs.demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

test-rapids: $(RAPIDS)/.installed
	PYTHONPATH=$(abspath $(RAPIDS)) $(BIN)/python -m pytest tests/placement tests/models $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.headline $(ARGS)

clean:
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Where there is a GPU, the local cluster needs the libraries for it.
GPU_EXTRA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV). This takes a few minutes, once."
	@$(BIN)/python -m pip install -q -e '.$(GPU_EXTRA:%=[%])'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$(GPU_EXTRA:%=%,)dev]'
	@touch $@ $(VENV)/.installed

$(RAPIDS)/.installed: Makefile | $(VENV)/.installed-dev
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(RAPIDS) $(RAPIDS_PINS)
	@touch $@
