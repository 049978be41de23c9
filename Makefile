PYTHON ?= python3
BIN := .venv/bin
# actionlint and ShellCheck. Those on PATH serve with `make lint LINTERS=`.
LINTERS := .venv/linters
WITH_LINTERS := env PATH="$(if $(LINTERS),$(CURDIR)/$(LINTERS)/bin:)$$PATH"
PINS := conformance/toolchains/pins
# A file's tests share their browsers and their exports, so each file stays in one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
TOOLCHAINS := --toolchain current --toolchain legacy

.PHONY: conformance test test-unit test-all primitives accuracy benchmark lint setup test-setup pins

conformance: setup
	$(BIN)/conformance run $(TOOLCHAINS) $(if $(findstring --runtimes,$(ARGS)),,--runtimes all) $(ARGS)

test: test-setup
	$(PYTEST) -m "not slow" $(ARGS)

test-unit: .venv/ready
	$(PYTEST) tests/unit $(ARGS)

test-all: test-setup
	$(PYTEST) $(ARGS)

primitives: setup
	$(BIN)/python -m benchmarks.primitives $(ARGS)

accuracy: setup
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

benchmark: setup
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/ready node_modules/ready $(LINTERS:=/ready)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	node_modules/.bin/eslint --max-warnings 0
	$(WITH_LINTERS) shellcheck action/*.sh .ci/run
	$(WITH_LINTERS) $(BIN)/python .ci/lint_action.py

setup: .venv/ready
	$(BIN)/python -m compileall -q conformance
	$(BIN)/conformance install $(TOOLCHAINS) --runtimes all

test-setup: setup
	$(BIN)/conformance install --toolchain onnx-only --profile mesa --browser firefox --browser webkit

# The marker comes last, so a set-up that was killed starts over.
.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--requirement requirements-dev.txt --editable .
	touch $@

node_modules/ready: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	touch $@

.venv/linters/ready: .venv/ready
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		actionlint=1.7.12 shellcheck=0.11.0
	touch $@

COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

pins: .venv/ready
	$(COMPILE) --extra dev pyproject.toml --output-file requirements-dev.txt
	$(COMPILE) $(PINS)/current.in --output-file $(PINS)/current.txt
	$(COMPILE) $(PINS)/legacy.in --output-file $(PINS)/legacy.txt
	$(COMPILE) $(PINS)/onnx-only.in --constraint $(PINS)/current.txt --output-file $(PINS)/onnx-only.txt
# jax2onnx asks for onnxruntime, which would overwrite the files of onnxruntime-gpu.
	$(filter-out --universal,$(COMPILE)) --python-platform x86_64-manylinux_2_28 $(PINS)/cuda.in \
		--constraint $(PINS)/current.txt --no-emit-package onnxruntime --output-file $(PINS)/cuda.txt
