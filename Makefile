PYTHON ?= python3
BIN := .venv/bin
SHELL := bash
# Without cached bytecode, every Airflow process compiles Airflow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo demo-alert test test-all test-tools lint requirements

setup: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpubench needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. With Airflow and PyTorch, that takes a few minutes and about 7 GB."
	@set -o pipefail; $(BIN)/pip install --progress-bar off -r requirements.txt -r requirements-dev.txt \
		| sed -nuE 's/^Collecting ((apache-airflow|great-expectations|nvidia-cublas|scipy|torch)=[^ ]*).*/  fetching \1/p; s/^Installing.*/  unpacking/p'
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/pip check
	@touch $@

# LLAMA_BIN=/folder/with/llama-bench skips the build.
demo: setup
	@GPUBENCH_HOME="$${GPUBENCH_HOME:-.demo}" $(BIN)/python -m gpubench_ops.airflow.demo $(if $(LLAMA_BIN),--bin-dir "$(LLAMA_BIN)")

demo-alert: setup
	@GPUBENCH_HOME="$${GPUBENCH_HOME:-.demo}" $(BIN)/python -m benchmarks.drills.demo_alert

# Real llama.cpp builds, docker-compose and actionlint. Without them, the tests that run them are skipped.
test-tools: setup
	$(BIN)/python -m tests.tools

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The quick tests: under three minutes on two cores.
test: setup
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

# Adds whole jobs and nights, Airflow, the browser, containers, real llama.cpp builds, PostgreSQL and PyTorch.
test-all: setup
	$(PYTEST) $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. A pin moves only if pyproject.toml rules it out, or with UV_ARGS=--upgrade.
COMPILE := pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make requirements"
UV ?= uv
requirements:
	$(UV) $(COMPILE) $(UV_ARGS) --all-extras pyproject.toml --output-file requirements.txt
	$(UV) $(COMPILE) $(UV_ARGS) --group dev --constraint requirements.txt --output-file requirements-dev.txt
