PYTHON ?= python3
NEW_PYTHON ?= $$(.ci/new-python)
BIN := .venv/bin
PYTEST := python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-all test-newest test-oldest lint docs pictures accelerator

demo: .venv/installed
	$(BIN)/calib-jax demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-slow
	$(BIN)/$(PYTEST) -m slow $(ARGS)

test-all: .venv/installed-slow
	$(BIN)/$(PYTEST) $(ARGS)

# These two run the tests in tests/versions.txt, each in an environment of its own.
VERSION_TOOLS := 'pytest>=8.2' pytest-xdist equinox pandas

test-newest:
	test -e .venv-newest/bin/pip || { python=$(NEW_PYTHON) && "$$python" -m venv .venv-newest; }
	.venv-newest/bin/pip install --quiet --no-compile --upgrade jax flax --editable . $(VERSION_TOOLS)
	.venv-newest/bin/$(PYTEST) @tests/versions.txt $(ARGS)

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable .
	.venv-oldest/bin/pip install --quiet --no-compile $(VERSION_TOOLS)
	.venv-oldest/bin/$(PYTEST) @tests/versions.txt $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accelerator: .venv/installed
	$(BIN)/python -m experiments.accelerator $(ARGS)

docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

pictures: .venv/installed-dev
	$(BIN)/python docs/redraw.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-slow: tests/requirements-slow.txt .venv/installed-dev
	$(BIN)/pip install --quiet --no-compile --requirement $<
	touch $@
