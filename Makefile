PYTHON ?= python3
TASK ?= denoising
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint reference bench gpu-check test-oldest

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

# Installs nothing, so that it needs no network. Without a .venv it uses $(PYTHON). A failed test does not keep the
# benchmark from running, and fails the last step.
GPU_RESULTS ?= results/gpu-check.md
GPU_PYTHON ?= $(if $(wildcard $(BIN)),$(BIN)/python,$(PYTHON))
gpu-check: FLAGS = $(if $(filter-out 0,$(REHEARSE)),--rehearse)
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py start "$(GPU_RESULTS)" $(FLAGS)
	-$(GPU_PYTHON) -m pytest tests/engine/test_gpu.py -q --tb=short --skip-after 240 --junitxml "$(GPU_RESULTS).xml" $(FLAGS)
	$(GPU_PYTHON) benchmarks/gpu_check.py finish "$(GPU_RESULTS)" $(FLAGS) $(BENCHMARK)

# The tests on the oldest versions that pyproject.toml admits. Not all have wheels for a newer Python.
OLDEST_PYTHON ?= python3.10
test-oldest: OLD = $(subst .venv,.venv-oldest,$(BIN))
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	$(OLD)/python -m pip install --quiet uv
	$(OLD)/uv pip install --quiet --python $(OLD)/python --upgrade --resolution lowest-direct --editable ".[dev]"
	$(OLD)/python -m pytest -n auto --maxprocesses 8 -q

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
