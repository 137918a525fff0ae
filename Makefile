PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin

# The first of these interpreters that has PYTHON_VERSION, or nothing.
find_python = $(shell for python in $(1); do \
	"$$python" --version 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.' && echo "$$python" && break; done)
PYTHON = $(call find_python,python$(PYTHON_VERSION) python3 python)
MISSING_PYTHON = Python $(PYTHON_VERSION) was not found: install it with `uv python install $(PYTHON_VERSION)` \
	or from python.org, or give its path with `make PYTHON=...`
CREATE_VENV = "$(or $(call find_python,"$(PYTHON)"),$(error $(MISSING_PYTHON)))" -m venv --clear .venv

.PHONY: demo test test-slow benchmark update-constraints

demo: .venv/installed
	$(BIN)/frugalconv train --model lenet_compound --data digits

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2

test-slow: .venv/installed
	$(BIN)/pytest -m slow

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Rebuilds .venv from the latest releases, and pins them.
update-constraints:
	$(CREATE_VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip > constraints.txt
	touch .venv/installed

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/pyvenv.cfg:
	$(CREATE_VENV)

# A .venv of another Python version is rebuilt.
ifeq ($(call find_python,$(BIN)/python),)
.PHONY: .venv/pyvenv.cfg
endif
