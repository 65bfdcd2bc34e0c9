PYTHON ?= python3
# Extras to add to .venv. With an NVIDIA GPU: make install EXTRAS=gpu. Later commands keep them.
EXTRAS ?=
# PyTorch's CPU builds, which spare a machine with no NVIDIA GPU gigabytes of CUDA. Empty takes the
# default build.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
WORK ?= build/benchmarks
BIN := .venv/bin
PIP := $(BIN)/python -m pip
INSTALLER := $(PIP) install --no-compile
TORCH := 'torch>=2.11' 'torchvision>=0.26'

comma := ,
space := $() $()
in_venv = $(wildcard .venv/lib/*/site-packages/$(1).dist-info)

# Extras only add up, so `make serve` after `make test` has nothing to install. The exceptions are
# `cpu` and `gpu`, which replace each other.
KEPT := $(subst $(comma), ,$(shell cat .venv/.extras 2>/dev/null))
ASKED := $(sort $(subst $(comma), ,$(EXTRAS)) $(if $(filter test lint,$(MAKECMDGOALS)),dev))
RUNTIME := $(firstword $(filter cpu gpu,$(ASKED) $(KEPT)) cpu)
CHOSEN := $(subst $(space),$(comma),$(sort $(RUNTIME) $(filter-out cpu gpu,$(ASKED) $(KEPT))))
INSTALLED := .venv/.installed-$(CHOSEN)

ifeq ($(filter cpu gpu,$(ASKED)),cpu gpu)
$(error The extras cpu and gpu overwrite each other's files. Name only one in EXTRAS)
endif

# The two builds of ONNX Runtime share a folder, so removing one breaks the other too.
ifeq ($(RUNTIME),gpu)
UNWANTED := $(if $(call in_venv,onnxruntime-*),onnxruntime onnxruntime-gpu)
UNWANTED += $(if $(call in_venv,torch-*+cpu),torch torchvision)
else
UNWANTED := $(if $(call in_venv,onnxruntime_gpu-*),onnxruntime onnxruntime-gpu)
endif

# torchvision imports only beside the torch that it was built for, so both come from one index. The
# blank variables hide any others that pip's settings name.
FROM_TORCH_INDEX := PIP_INDEX_URL='$(TORCH_INDEX)' PIP_EXTRA_INDEX_URL=' ' PIP_FIND_LINKS=' ' \
  $(PIP) --disable-pip-version-check

.PHONY: install install-torch serve test lint gpu rules

install: $(INSTALLED)

# Skipping byte-compilation saves minutes on torch and transformers, most of which is never imported.
# The rest is compiled on first use, and must be kept, or each start takes three times as long.
unexport PYTHONDONTWRITEBYTECODE
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	rm -f .venv/.installed-*
	$(if $(strip $(UNWANTED)),$(PIP) uninstall --quiet --yes $(UNWANTED))
	@$(MAKE) --no-print-directory install-torch
	$(INSTALLER) --editable '.[$(CHOSEN)]'
	echo $(CHOSEN) > .venv/.extras
	touch $@

# This is pip's work whatever INSTALLER is, since pip's settings may name a nearer copy of torch.
# The index is first asked once and briefly, so that a closed network costs only seconds.
install-torch:
	@if [ -n '$(call in_venv,torchvision-*)' ]; then exit 0; fi; \
	if [ -n '$(TORCH_INDEX)' ] && [ $(RUNTIME) = cpu ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  echo "No NVIDIA GPU was found, so torch's CPU build will do."; \
	  $(FROM_TORCH_INDEX) index versions torch --retries 0 --timeout 5 >/dev/null 2>&1 \
	    && $(FROM_TORCH_INDEX) install --no-compile $(TORCH) && exit 0; \
	  echo "TORCH_INDEX did not supply it. Going on with the default build."; \
	fi; \
	$(PIP) install --no-compile $(TORCH)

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
	$(BIN)/python -m benchmarks.serving.request_path $(DATA)/photos $(WORK)

# The Prometheus Operator takes rules only as a resource, which kustomize cannot make of plain files.
rules:
	{ echo '# `make rules` writes this from deploy/prometheus.'; \
	  printf 'apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n  name: trustlora\n'; \
	  printf '  labels: {app.kubernetes.io/name: trustlora}\nspec:\n  groups:\n'; \
	  sed -e '/^groups:/d' -e 's/^./  &/' deploy/prometheus/recording.yml deploy/prometheus/alerts.yml; \
	} > deploy/kubernetes/base/prometheus-rule.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
