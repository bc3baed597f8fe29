PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BIOME := npx --yes --prefer-offline @biomejs/biome@2.6.12
C_SOURCES := $(shell find src -name '*.c' -o -name '*.h')

.PHONY: setup serve test browser lint lint-js docs gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(C_SOURCES)
	@echo "Installing Baton into .venv. The first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps mistral-common speculators  # They are oracles, and would hold packages back.
	touch $@

serve: setup
	$(BIN)/baton serve $(MODEL) $(ARGS)

# Three at a time, as many tests wait for a timeout or for a process. Without cached bytecode,
# each of those processes would compile Baton again.
test: setup $(if $(ARGS),$(if $(findstring dashboard,$(ARGS)),browser),browser)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# The dashboard's tests use the machine's Chromium, or else Playwright's own.
browser: setup
	@command -v chromium > /dev/null \
		|| { test "$$(id -u)" = 0 && { apt-get update -qq; apt-get install -qqy chromium; }; } \
		|| $(BIN)/playwright install --only-shell chromium

docs: setup
	$(BIN)/python docs/generate.py

lint: setup lint-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# npx fetches Biome into npm's cache. `make lint-js ARGS=--write` formats the scripts.
lint-js:
	@command -v npx > /dev/null || { echo "The dashboard's lint needs Node.js and npm."; exit 1; }
	$(BIOME) check --error-on-warnings $(ARGS)

# This installs nothing, so that it runs on a machine without a network.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) \
		-m benchmarks.gpu_check $(if $(SMALL),--small) $(ARGS)
