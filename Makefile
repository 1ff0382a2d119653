PYTHON ?= python3
TASK ?= denoising
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint reference

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(TASK)

test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# options/schema.json and docs/options.md come from the options' declarations.
reference: .venv/.dev
	$(BIN)/python tools/write_reference.py

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
