# pyenv falls back to the system's Python if the release in .python-version is not installed. If that one is too old,
# take the python3 that is selected outside this directory.
PRINT_PYTHON := python3 -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell $(PRINT_PYTHON) || (cd / && $(PRINT_PYTHON)) || echo python3)
BIN := .venv/bin
PACKAGE_INSTALLED := .venv/package-installed
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install install-oracles demo test test-quick lint format

install: $(INSTALLED)

$(PACKAGE_INSTALLED): pyproject.toml
	"$(PYTHON)" -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(PACKAGE_INSTALLED)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Label Studio's and CVAT's own readers, and OpenVINO, which tests compare the written files with. Datumaro and OpenVINO
# pin older releases of NumPy and Pillow than this package needs, so their requirements are named without the limits.
install-oracles: $(INSTALLED)
	$(BIN)/pip install --quiet label-studio-sdk defusedxml imagesize json-stream orjson pyarrow ruamel.yaml shapely
	$(BIN)/pip install --quiet --no-deps "datumaro>=1.13" "openvino>=2026.5"

demo: $(PACKAGE_INSTALLED)
	$(BIN)/cucssod demo

test: $(INSTALLED)
	$(PYTEST) --durations 20

test-quick: $(INSTALLED)
	$(PYTEST) -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
