PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ZOO ?= .venv-zoo
# The folder of public models and data sets that the benchmarks read.
DATA ?= ../shared/data

PIP := $(BIN)/pip install --quiet --constraint requirements/pins.txt
NATIVE := $(wildcard native/*.* native/*/*) setup.py
# Threads that spin while they wait would starve the other processes.
IN_PARALLEL = OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
PRETEND = $(BIN)/pytest -p tests.cuda.pretend -m 'cuda or pretend_gpu' \
	$(sort $(shell grep -rlE 'mark\.(cuda|pretend_gpu)' tests --include='test_*.py'))

.PHONY: demo test test-pretend-gpu test-slow test-zoo test-install fuzz sanitize format bench gpu-check

demo: $(VENV)/.package
	$(BIN)/halfstep demo

test: $(VENV)/.tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(IN_PARALLEL)
	$(PRETEND)

# The `cuda` tests on CPU tensors that are held to CUDA's rules: see docs/cuda.md.
test-pretend-gpu: $(VENV)/.tests
	$(PRETEND)

test-slow: $(VENV)/.peers
	$(BIN)/pytest -m slow

# torchvision, timm and Ultralytics need a later PyTorch, and so an environment of their own.
test-zoo: $(ZOO)/.packages
	YOLO_OFFLINE=True $(ZOO)/bin/pytest -m zoo tests/integrations tests/precision

test-install: $(VENV)/.tests
	$(BIN)/pytest -m install

# Damaged files for every reader: see docs/limits.md.
fuzz: $(VENV)/.tests
	$(BIN)/python -m fuzz $(if $(SECONDS),--seconds $(SECONDS)) $(if $(SEED),--seed $(SEED))

# The kernels' tests on new random shapes each time, with a library that checks every access.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(VENV)/.tests
	rm -rf build/sanitized
	CXXFLAGS='$(SANITIZE)' LDFLAGS='$(SANITIZE)' $(PIP) --no-deps --target build/sanitized .
	nm -D build/sanitized/halfstep/kernels/native/libhalfstep.so | grep -q __asan_report
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitized \
		$(BIN)/pytest --capture=sys --hypothesis-profile=random tests/kernels \
		tests/backends/cpu --ignore tests/kernels/triton

format: $(VENV)/.tests
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i native/*.* native/*/* benchmarks/*.cpp

bench: $(VENV)/.peers $(ZOO)/.packages
	YOLO_OFFLINE=True $(ZOO)/bin/python -m benchmarks.inference --data $(DATA) --today
	$(BIN)/python -m benchmarks.inference --data $(DATA) --avx2
	YOLO_OFFLINE=True $(ZOO)/bin/python -m benchmarks.training --data $(DATA) --warm
	YOLO_OFFLINE=True $(ZOO)/bin/python -m benchmarks.training --data $(DATA)
	$(BIN)/python -m benchmarks.manual

# With the machine's own Python and PyTorch: nothing is installed.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m benchmarks.cuda $(ARGS)

$(VENV)/.package: pyproject.toml requirements/pins.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) $(shell grep '^torch==' requirements/pins.txt)
	$(PIP) --editable '.[coco,lmdb,onnx,ui]'
	touch $@

$(VENV)/.tests: $(VENV)/.package requirements/tests.txt
	$(PIP) --requirement requirements/tests.txt
	touch $@

$(VENV)/.peers: $(VENV)/.tests requirements/peers.txt
	$(PIP) --requirement requirements/peers.txt
	touch $@

$(ZOO)/.packages: pyproject.toml requirements/zoo.txt $(NATIVE)
	test -x $(ZOO)/bin/pip || $(PYTHON) -m venv $(ZOO)
	$(ZOO)/bin/pip install --quiet --requirement requirements/zoo.txt --editable '.[onnx]'
	touch $@
