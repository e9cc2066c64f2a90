PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PROTO := proto/fedkg_proto/fedkg.proto
protoc = $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(1) --grpc_python_out=$(1) \
	--plugin=$(BIN)/protoc-gen-mypy --mypy_out=quiet:$(1) \
	--plugin=$(BIN)/protoc-gen-mypy_grpc --mypy_grpc_out=quiet:$(1) $(PROTO)

.PHONY: demo test promises lint stubs

demo: .venv/installed
	$(BIN)/fedkg demo

test: promises
	$(PYTEST) -m "not promises and not operations and not monitoring and not deployment and not browser"

promises: .venv/installed-dev
	$(PYTEST) -m promises --cov

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf .venv/stubs && mkdir .venv/stubs
	$(call protoc,.venv/stubs)
	for stub in .venv/stubs/fedkg_proto/*; do diff $$stub proto/fedkg_proto || exit 1; done

stubs: .venv/installed-dev
	$(call protoc,proto)

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fedkg needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt -r requirements-dev.txt
	touch $@
