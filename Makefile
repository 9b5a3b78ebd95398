# Every target sets up what it needs, in .venv. Pass overrides as ARGS: make run ARGS="policy=sjf".
PYTHON ?= python3
# The version that the tests run on. Any from 2.11 works: make engine TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The vLLM that the plug-in is tested in. It gets an environment of its own.
VLLM ?= 0.35.0
VLLM_ENV := .venv/vllm-$(VLLM)
export WANDB_ERROR_REPORTING := false

.PHONY: run engine serve test vllm lint gpu profiles

run: .venv/.simulator
	$(BIN)/python -m experiments.run $(ARGS)

engine: .venv/.engine
	$(BIN)/python -m experiments.run backend=engine $(ARGS)

serve: .venv/.engine
	$(BIN)/python -m experiments.serve $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Tests the plug-in in vLLM's own engine and server, on a fake model. It needs no GPU.
vllm: $(VLLM_ENV)/.ready
	$(VLLM_ENV)/bin/python -m pytest tests/in_vllm $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checks the GPU path, then benchmarks it. It needs no download.
# With VLLM_URL=http://HOST:PORT its peer is that vLLM, started as docs/performance.md says.
LIKE_VLLM := policy=vllm policy.token_budget=8192 policy.max_batch_size=1024 kv.blocks=8192
gpu: .venv/.dev
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a GPU, and torch sees no CUDA device')"
	$(BIN)/python -m pytest tests/engines/test_kernels.py tests/engines/test_models.py tests/engines/test_serving.py \
		tests/engines/test_sampling.py tests/engines/test_overlap.py tests/engines/test_generation.py \
		tests/engines/test_memory.py -m "not downloads"
	$(BIN)/python -m experiments.bench model=llama3_8b model.weights=random \
		$(if $(VLLM_URL),bench.vllm_url=$(VLLM_URL) $(LIKE_VLLM)) $(ARGS)

# Rebuilds the shipped profiles from the public measurements: see docs/accuracy.md.
profiles: .venv/.simulator
	$(BIN)/python -m experiments.calibrate calibrate.published=$(HEADWAY_DATA)/measured hydra.run.dir=outputs/profiles
	cp outputs/profiles/*.json simulator/profiles/

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.simulator: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.engine: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[engine,serve]"
	touch $@ .venv/.simulator

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[engine,serve,dashboard,joblib,slurm,optuna,dev]"
	touch $@ .venv/.engine .venv/.simulator

$(VLLM_ENV)/.ready: pyproject.toml tests/in_vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/python -m pip install --quiet --no-compile "$(TORCH)" --editable . --requirement tests/in_vllm/requirements.txt
	$(VLLM_ENV)/bin/python -m pip install --quiet --no-compile --no-deps vllm==$(VLLM) \
		xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1
	touch $@
