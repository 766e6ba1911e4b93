PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/.installed

# torch goes in first and alone, so that no other package's requirement chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,tensorboard,ui]"
	touch $@

demo: install
	$(BIN)/python train/sft.py --config examples/demo.yaml --overwrite_output_dir true
	$(BIN)/python examples/before_and_after.py out/demo

# Most of the time goes to starting processes, so two workers of one thread beat one of two.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
