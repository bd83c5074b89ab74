# Every target but gpu-check installs what it needs into .venv first.
BIN := $(CURDIR)/.venv/bin
# uv unpacks the 11 GB on all cores. It does not read pip's settings, so it is given those that say where packages are.
# Modules are compiled as they are first imported, which most never are.
from_pip = $(shell $(BIN)/python -m pip config list | sed -n "s/^[^.]*\.$(1)='\(.*\)'$$/\1/p" | head -1)
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --cache-dir .venv/cache --system-certs \
	--index-strategy unsafe-best-match $(addprefix --index-url=,$(call from_pip,index-url)) \
	$(addprefix --extra-index-url=,$(call from_pip,extra-index-url)) $(addprefix --constraint=,$(call from_pip,constraint))
# The release that the tests and benchmarks run on. `make versions` installs the others beside it.
SGLANG := sglang==0.5.23
# Without cached bytecode every server start compiles SGLang again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH):$(CURDIR)/.venv/tools/bin

.PHONY: demo test test-all versions lint benchmark gpu-check compat example soak install

demo: .venv/server.done
	liveweights demo

test test-all versions: export OMP_NUM_THREADS = 1

test: install
	tests/run.sh -m "not slow" $(ARGS)

test-all: install
	tests/run.sh $(ARGS)

versions: install
	python -m tests.versions $(ARGS)

lint: .venv/dev.done
	ruff check .
	ruff format --check .
	mypy
	lint-imports

benchmark: .venv/dev.done
	python -m benchmark $(ARGS)

# It runs on the machine's own torch and Triton, or on .venv's once that exists.
PYTHON ?= python3
gpu-check:
	$(PYTHON) -m benchmark.gpu_check $(ARGS)

compat: .venv/dev.done
	python 3rdparty/run.py $(ARGS)

example: .venv/dev.done
	python examples/grpo.py $(ARGS)

soak: .venv/dev.done
	python -m benchmark.soak $(ARGS)

install: .venv/dev.done .venv/megatron.done .venv/tools.done

.venv/uv.done:
	python3 -m venv .venv
	$(BIN)/python -m pip install --quiet "uv>=0.13"
	touch $@

.venv/server.done: pyproject.toml .venv/uv.done
	@echo "Installing SGLang and torch into .venv."
	@$(INSTALL) -e ".[sglang]" $(SGLANG)
	touch $@

# The frameworks pin their own torch and transformers, so they come without their dependencies.
.venv/dev.done: .venv/server.done tests/frameworks.txt
	@$(INSTALL) -e ".[sglang,s3,ray,dev]" $(SGLANG)
	@DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(INSTALL) --no-deps --no-build-isolation -r tests/frameworks.txt
	touch $@

.venv/megatron.done: tests/megatron.txt | .venv/uv.done
	@$(INSTALL) --no-deps --upgrade --target .venv/megatron -r $<
	touch $@

.venv/tools.done: | .venv/uv.done
	tests/install-tools.sh .venv/tools
	touch $@
