# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(shell find shmlock csrc -type f -not -name '*.pyc' -not -name '*.so') setup.py pyproject.toml

.PHONY: demo test test-all soak lint model sanitize torture bench clean

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# The tests run against the installed wheel, not the checkout.
test: $(VENV)/installed $(VENV)/with-test
	$(BIN)/pytest -n 4 -q $(ARGS)

# Interpreters by name or by path.
PYTHONS ?= python3.11 python3.12 python3.13 python3.14 python3.15
test-all:
	for python in $(PYTHONS); do \
		version=$$($$python -c 'import sys; print("%d.%d" % sys.version_info[:2])') && \
		$(MAKE) test PYTHON=$$python VENV=.venv-$$version || exit; \
	done

RUNS ?= 20
soak: $(VENV)/installed $(VENV)/with-test
	tools/soak $(BIN)/python $(RUNS)

model:
	$(PYTHON) tools/model

sanitize: $(VENV)/installed $(VENV)/with-test
	$(BIN)/python tools/sanitize $(ARGS)

torture: $(VENV)/installed
	$(BIN)/python tools/torture $(or $(ARGS),--seconds 30)

lint: $(VENV)/installed $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd $(VENV) && bin/python -m mypy.stubtest --mypy-config-file $(CURDIR)/pyproject.toml shmlock
	CFLAGS="-O2 -Werror" $(BIN)/python setup.py -q build_ext --force -b $(VENV)/strict -t $(VENV)/strict

bench: $(VENV)/installed $(VENV)/with-bench
	$(BIN)/python tools/bench $(ARGS)

clean:
	rm -rf .venv* build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	rm -rf build
	$(BIN)/pip install -q --disable-pip-version-check .
	touch $@

$(VENV)/with-%: pyproject.toml | $(VENV)/installed
	$(BIN)/pip install -q --disable-pip-version-check '.[$*]'
	touch $@
