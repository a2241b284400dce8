PYTHON ?= python3

.PHONY: demo test

demo: .venv/installed
	.venv/bin/nin demo

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	OMP_WAIT_POLICY=passive .venv-test/bin/pytest -q -n 2 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --editable ".[dev]"
	touch $@
