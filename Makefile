PYTHON ?= python3
# Another build of torch, such as the one for older drivers: make install TORCH_BUILD=cu126
TORCH_BUILD ?=
BIN := .venv/bin

.PHONY: install demo test test-all lint docs sweep gpu-check

install: .venv/.installed

# torch goes in first and alone, so that no other package's requirement chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0$(if $(TORCH_BUILD),+$(TORCH_BUILD) --index-url https://download.pytorch.org/whl/$(TORCH_BUILD))
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,tensorboard,ui]"
	touch $@

demo: install
	$(BIN)/python train/sft.py --config examples/demo.yaml --overwrite_output_dir true
	$(BIN)/python examples/before_and_after.py out/demo

# Most of the time goes to starting processes, so two workers of one thread beat one of two.
test: install
	$(BIN)/python -m compileall -q src tests/support
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Also every variant of a behaviour: each stage with each adapter, precision and optimizer.
test-all: export SHARDTUNE_EXHAUSTIVE = 1
test-all: test

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate_options.py

sweep: install
	$(BIN)/python benchmarks/sweep.py

# For the benchmark, DATA names a folder with alpaca_en_demo.json, and MODEL a model. Both have defaults.
# They are emptied here, since clusters often have a $DATA of their own in the environment.
DATA =
MODEL =
gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(if $(DATA),--data "$(DATA)") $(if $(MODEL),--model "$(MODEL)")
