PYTHON ?= python3
# With an NVIDIA GPU, in a fresh clone: make install EXTRAS=gpu,dev. Later commands keep the choice.
EXTRAS ?= $(shell cat .venv/.extras 2>/dev/null || echo cpu,dev)
WORK ?= build/benchmarks
BIN := .venv/bin
INSTALLER := $(BIN)/python -m pip install --no-compile
INSTALLED := .venv/.installed-$(EXTRAS)

.PHONY: install serve test lint gpu

install: $(INSTALLED)

# Skipping byte-compilation saves minutes on torch and transformers, most of which is never imported.
# The rest is compiled on first use, and must be kept, or each start takes three times as long.
unexport PYTHONDONTWRITEBYTECODE
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALLER) --editable '.[$(EXTRAS)]'
	echo $(EXTRAS) > .venv/.extras
	touch $@

# Options go in ARGS: make serve ARGS='--port 9000'
serve: install
	$(BIN)/trustlora serve $(ARGS)

# Tests often wait for a server, so three keep two cores busy. More threads would only contend.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

# The CUDA tests, then the benchmarks. DATA is as docs/speed.md describes.
gpu:
	$(MAKE) install EXTRAS=gpu,dev,bench
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "No CUDA device."'
	$(BIN)/pytest tests/engine -k cuda
	$(BIN)/python -m benchmarks.agreement $(DATA) $(WORK)
	$(BIN)/python -m benchmarks.trust_cost $(DATA)
	$(BIN)/python -m benchmarks.serving $(DATA)/photos $(WORK) --plot $(WORK)/speed.png

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
