BIN := .venv/bin

DATA ?= $(or $(GLAUCOFED_TEST_DATA),../shared/data)/hospitals

.PHONY: install demo test lint docs bench bench-gpu FORCE

install: .venv/installed

# The script runs every time, and rewrites pyvenv.cfg only when it has to create the environment.
.venv/pyvenv.cfg: FORCE
	@tools/create-venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/glaucofed demo --out runs/demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m glaucofed_common.settings.reference > docs/settings.md
	$(BIN)/python -m glaucofed.reference > docs/api.md

bench: install
	$(BIN)/python -m benchmarks "$(DATA)" $(JOBS)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu "$(DATA)" runs/bench-gpu
