PYTHON ?= python3

.PHONY: demo test

demo: .venv/installed
	.venv/bin/nin demo

test: .venv-test/fetched
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive .venv-test/bin/pytest -q -n 2 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable .
	touch $@

.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --editable ".[dev]"
	touch $@

# The tests of demo.html need its runtime, and use no network themselves.
.venv-test/fetched: .venv-test/installed src/nin/inference/web/runtime.py
	NIN_CACHE=.venv-test/nin-cache .venv-test/bin/python -c "from nin.inference.web import runtime; runtime.archive()"
	touch $@
