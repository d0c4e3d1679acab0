PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cluster test-hardware soak soak-cluster bench lint

demo: .venv/examples.stamp
	$(BIN)/python examples/demo.py

test: lint
	scripts/install-kubectl
	scripts/install-chromium
	scripts/install-mpi
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 --dist loadfile

test-cluster: .venv/test.stamp
	scripts/testcluster install
	scripts/install-mpi
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 4 --dist loadfile --timeout 900 tests/kubernetes

test-hardware: .venv/test.stamp
	$(BIN)/pytest tests/hardware

soak: .venv/test.stamp
	$(BIN)/python -m compileall -q src
	CHAOS_KILLS=1000 $(BIN)/pytest -n auto -rP tests/e2e/test_chaos.py

soak-cluster: .venv/test.stamp
	CHAOS_KILLS=200 $(BIN)/pytest tests/kubernetes/test_chaos.py

bench: .venv/test.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m bench $(ARGS)

lint: .venv/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
