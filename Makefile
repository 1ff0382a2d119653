PYTHON ?= python3
TASK ?= denoising
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint reference bench gpu-check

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

bench: .venv/.dev
	$(BIN)/python benchmarks/everything.py

# Installs nothing, so that it needs no network. Without a .venv it uses $(PYTHON).
gpu-check: GPU_PYTHON = $(if $(wildcard $(BIN)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no GPU here.')"
	$(GPU_PYTHON) -m pytest -m gpu -q
	$(GPU_PYTHON) benchmarks/gpu.py

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
