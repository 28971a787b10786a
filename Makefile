PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install quickstart test test-downloads lint

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt requirements-onnx.txt requirements-litert.txt
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/keras-fractal train --data=digits --run_dir=runs/quickstart
	$(BIN)/python -m tools.sample_digits runs/quickstart/samples
	$(BIN)/keras-fractal predict --saved_model=saved_models/quickstart runs/quickstart/samples

test: .venv/.installed-dev
	$(BIN)/pytest --quiet --numprocesses=3 --dist=loadfile
	KERAS_BACKEND=jax JAX_COMPILATION_CACHE_DIR="$(CURDIR)/.venv/jax-cache" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
		$(BIN)/pytest --quiet --numprocesses=2 tests/layers tests/models \
		tests/training/test_objective.py tests/training/test_supplied.py tests/training/test_tied.py \
		tests/training/test_jax_gpu.py

test-downloads: .venv/.installed-dev
	$(BIN)/pytest --quiet -m download

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
