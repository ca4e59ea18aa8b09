PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV := $(VENV)-cuda
CUDA_PYTHON ?= $(CUDA_VENV)/bin/python
WORKLOAD_OPTION = $(if $(WORKLOAD),--workloads $(WORKLOAD))
# Only the tests use PyTorch, to compare with transformers and PEFT.
TORCH := torch==2.16.0 peft==0.22.0

.PHONY: quickstart test test-long test-exact test-serve test-package test-gpu benchmark-gpu \
	compile-report lint lock

quickstart: $(VENV)/.ready
	$(BIN)/python -m jaxrl.train --config configs/quickstart.py $(ARGS)

test: $(VENV)/.torch
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-long: $(VENV)/.torch
	$(BIN)/python -m pytest -m long $(ARGS)

test-exact: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not long" tests/invariance tests/backends $(ARGS)

# In an environment of its own, since JetStream brings TensorFlow.
test-serve:
	$(MAKE) VENV=$(VENV)-serve $(VENV)-serve/.serve
	$(VENV)-serve/bin/python -m pytest tests/serving/test_serve.py $(ARGS)

test-package: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 -m package tests/test_package.py $(ARGS)

# The workers share one GPU, so none of them keeps a memory pool.
test-gpu: $(CUDA_VENV)/.torch
	JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_ALLOCATOR=platform OMP_NUM_THREADS=1 $(CUDA_PYTHON) -m pytest \
		-n logical --maxprocesses 16 --maxschedchunk 1 -v -rsf --tb short -m "not long" \
		tests/gpu tests/backends/test_gpu.py $(ARGS)

benchmark-gpu: $(CUDA_VENV)/.cuda
	JAX_PLATFORMS=cuda $(CUDA_PYTHON) -m benchmarks.gpu $(WORKLOAD_OPTION) $(if $(TRL),--trl $(TRL)) $(ARGS)

compile-report: $(CUDA_VENV)/.cuda
	$(CUDA_PYTHON) -m benchmarks.compile_report $(WORKLOAD_OPTION) \
		$(if $(OUTPUT_DIRECTORY),--output-directory "$(OUTPUT_DIRECTORY)") $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --python-version 3.14 --no-annotate --no-header \
		pyproject.toml --group dev --output-file requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.ready: $(BIN)/uv pyproject.toml requirements.lock
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock -e .
	touch $@

$(VENV)/.torch: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

$(VENV)/.serve: $(VENV)/.ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python -e ".[serve]"
	touch $@

$(CUDA_VENV)/.cuda: $(BIN)/uv pyproject.toml requirements.lock
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CUDA_VENV)
	$(BIN)/uv pip install --quiet --python $(CUDA_VENV)/bin/python -r requirements.lock -e ".[cuda]"
	touch $@

$(CUDA_VENV)/.torch: $(CUDA_VENV)/.cuda
	$(BIN)/uv pip install --quiet --python $(CUDA_VENV)/bin/python -e ".[cuda]" $(TORCH)
	touch $@
