PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Packages are installed with --no-compile, so Python must be free to cache the few modules that get imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint wheel ready

demo: $(VENV)/.core
	$(BIN)/nnarmor demo -o demo

test: ready
	NNARMOR_TENSORFLOW=$(abspath $(VENV))/tensorflow/bin/python $(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel, and uses it as a newcomer would: in a clean environment, outside the checkout.
wheel: $(VENV)/.dev
	rm -rf build dist
	$(BIN)/pip wheel -q --no-deps -w dist .
	tests/installed.sh $(PYTHON) dist/*.whl

ready: $(VENV)/.dev $(VENV)/.tensorflow

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile torch==2.13.0 -e ".[all,dev]"
	touch $@ $(VENV)/.core

# TensorFlow gets an environment of its own, as the manual advises.
$(VENV)/.tensorflow: | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/tensorflow
	$(VENV)/tensorflow/bin/pip install -q --no-compile tensorflow-cpu tf2onnx
	touch $@
