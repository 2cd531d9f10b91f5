PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.core
	$(BIN)/nnarmor demo -o demo

test: $(VENV)/.dev $(VENV)/.tensorflow
	NNARMOR_TENSORFLOW=$(abspath $(VENV))/tensorflow/bin/python $(BIN)/pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[all,dev]"
	touch $@

# TensorFlow gets an environment of its own, as the manual advises.
$(VENV)/.tensorflow: $(VENV)/.core
	$(PYTHON) -m venv $(VENV)/tensorflow
	$(VENV)/tensorflow/bin/pip install -q --no-compile tensorflow-cpu tf2onnx
	touch $@
