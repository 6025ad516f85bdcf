PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install quickstart test test-all test-cluster gpu-check lint format

install: $(VENV)/installed

$(VENV)/installed: .python-version pyproject.toml constraints.txt
	@test ! -e $(BIN) || test -e $(BIN)/$(notdir $(PYTHON)) || ! echo "$(VENV) holds another Python. Delete it."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/vrec run quickstart

test: install
	$(BIN)/pytest -m "not slow"

test-all: install
	$(BIN)/pytest

# `ray up` and `ray down` stop Ray by name, so they get a process table and a network of their own.
test-cluster: install
	unshare --net --pid --mount --uts --fork --kill-child --mount-proc \
		sh -c 'ip link set lo up && hostname localhost && $(BIN)/pytest tests/cluster; exit $$?'

# OPTIONS go to the benchmark, such as OPTIONS="--data PATH --items PATH".
gpu-check: install
	$(BIN)/python experiments/benchmarks/gpu_check.py $(OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
