PYTHON ?= python3
NEW_PYTHON ?= $$(.ci/new-python)
BIN := .venv/bin
PYTEST := python -m pytest -n 2 --dist loadgroup
# Only the development environment is pinned. `make test-newest` watches what users install.
INSTALL_LOCKED := $(BIN)/pip install --quiet --no-compile --constraint requirements.lock

.PHONY: demo test test-slow test-release test-newest test-oldest lint lock docs pictures accelerator

demo: .venv/installed
	$(BIN)/calib-jax demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/$(PYTEST) -m "not slow and not release" $(ARGS)

test-slow: .venv/installed-slow
	$(BIN)/$(PYTEST) -m "slow and not release" $(ARGS)

test-release: .venv/installed-slow
	$(BIN)/$(PYTEST) -m release $(ARGS)
	$(MAKE) test-newest ARGS=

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

lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --fork-strategy fewest \
		--no-header --no-annotate --extra dev pyproject.toml tests/requirements-slow.txt --output-file requirements.lock

accelerator: .venv/installed
	$(BIN)/python -m experiments.accelerator $(ARGS)

docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

pictures: .venv/installed-dev
	$(BIN)/python docs/redraw.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL_LOCKED) --editable .
	touch $@

.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL_LOCKED) --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-slow: tests/requirements-slow.txt .venv/installed-dev
	$(INSTALL_LOCKED) --requirement $<
	touch $@
