PYTHON ?= python3
# With an NVIDIA GPU: make install EXTRAS=gpu,dev
EXTRAS ?= cpu,dev
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test lint

install: $(INSTALLED)

# Skipping byte-compilation saves minutes on torch and transformers, most of which is never imported.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --editable '.[$(EXTRAS)]'
	touch $@

# Options go in ARGS: make serve ARGS='--port 9000'
serve: install
	$(BIN)/trustlora serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
