PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions that RAPIDS pins, laid over the environment for a second run of the tests.
RAPIDS := $(VENV)/rapids-pins
RAPIDS_PINS := dask==2026.7.1 distributed==2026.7.1 'pandas>=3.0,<3.1'

.PHONY: serve browser demo demo-hdfs test test-platforms test-rapids lint bench clean

demo: $(VENV)/.installed
	@$(BIN)/python -m flows.demo

demo-hdfs: $(VENV)/.installed
	@$(BIN)/python -m tests.hdfs.demo

serve: $(VENV)/.installed
	@exec $(BIN)/python -m deployments.serve $(ARGS)

# The tests of the UI need Chromium. Where it cannot be had, they skip, except in CI.
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	  || command -v google-chrome >/dev/null || { test "$$(id -u)" = 0 && apt-get update -qq \
	  && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; } \
	  || echo "Install Chromium to run the tests of the UI."

test: browser $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

test-platforms: $(VENV)/.installed-dev
	$(BIN)/python -m tests.platforms.real $(ARGS)

test-rapids: $(RAPIDS)/.installed
	PYTHONPATH=$(abspath $(RAPIDS)) $(BIN)/python -m pytest tests/placement tests/models $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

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
