PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt
ONE_CORE := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1

.PHONY: demo test lint docs benchmarks constraints

demo: .venv/plain
	$(BIN)/sparsefold demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed
	$(BIN)/mkdocs build --quiet --strict

# Where a peer uses one core, so does sparsefold.
benchmarks: .venv/peers
	$(if $(DATA),,$(error set DATA to a directory with the layout of docs/benchmarks.md))
	$(BIN)/python benchmarks/real.py "$(DATA)"
	$(ONE_CORE) $(BIN)/python benchmarks/real.py "$(DATA)" serial
	$(BIN)/python benchmarks/speed.py "$(DATA)"
	$(ONE_CORE) $(BIN)/python benchmarks/speed.py "$(DATA)" every_peer
	$(BIN)/python benchmarks/accuracy.py "$(DATA)"
	$(ONE_CORE) $(BIN)/python benchmarks/upsampling.py "$(DATA)"
	$(ONE_CORE) $(BIN)/python benchmarks/images.py "$(DATA)"
	$(ONE_CORE) $(BIN)/python benchmarks/surfaces.py "$(DATA)"
	$(BIN)/python benchmarks/reconstruction.py "$(DATA)"
	$(BIN)/python benchmarks/sizes.py

# Pin the latest release of every development dependency.
constraints: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

# uv finds or downloads the interpreter that .python-version names, whatever $(PYTHON) is.
# It is installed from outside the checkout, where pyenv does not demand that interpreter too.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/plain: .venv/created pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/installed: .venv/plain
	$(INSTALL) --editable '.[test]'
	touch $@

.venv/peers: .venv/installed
	$(INSTALL) --editable '.[benchmark]'
	touch $@
