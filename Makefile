# Every target sets up what it needs in .venv, from Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := TILEMUL_REQUIRE_KERNELS=1 $(BIN)/pip install --quiet --constraint constraints.txt
KERNEL_SOURCES := $(wildcard workers/tilemul_workers/_c/*/*) $(shell find workers/tilemul_workers/_generator -name '*.py') \
	workers/tilemul_workers/_engine/kernel_table.py workers/tilemul_workers/_engine/schemes.py
SOAK_SECONDS ?= 300
# Many tests wait for a server, so three processes keep two cores busy. With 0, they run in pytest's own.
TEST_PROCESSES ?= 3
SYSTEM_TESTS := tests/system tests/gpu
# tests/conftest.py makes the groups. BLAS's idle threads would spin on the cores that the other processes need.
# Many images turn the bytecode cache off, and each process that a test starts would compile the source again.
PYTEST := OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-system lint sanitize check-neon check-avx512 check-clang check-old-toolchain check-install \
	check-lowest check-newest check-compose check-cuda check-macos check-models dist soak bench clean

run: .venv/installed
	$(BIN)/python examples/first_product.py

# PyTorch's tests skip without it. It is large, so the test targets leave it out, and CI makes this first.
.venv/torch: .venv/installed
	$(INSTALL) torch transformers sentence-transformers
	touch $@

test: .venv/installed
	$(PYTEST) $(SYSTEM_TESTS:%=--ignore=%)

test-system: .venv/cuda
	$(PYTEST) $(SYSTEM_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: .venv/installed
	$(BIN)/python tools/cross_check.py sanitize

check-neon check-avx512 check-clang check-old-toolchain: check-%: .venv/installed
	$(BIN)/python tools/cross_check.py $*

check-cuda: .venv/cuda
	$(BIN)/python tools/check_cuda.py

check-macos: .venv/zig
	$(BIN)/python tools/check_macos.py

check-models: .venv/torch
	$(BIN)/python tools/check_models.py

check-install: .venv/auditwheel
	$(BIN)/python tools/check_install.py

check-lowest check-newest: check-%: .venv/installed
	$(BIN)/python tools/check_versions.py $*

dist: .venv/auditwheel
	$(BIN)/python tools/build_dist.py

check-compose: .venv/installed
	$(BIN)/python tools/check_compose.py

soak: .venv/installed
	$(BIN)/python -m tests.soak --seconds $(SOAK_SECONDS)

# The two variables would hold NumPy's BLAS below its best.
bench: .venv/peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE ORT_DISABLE_TELEMETRY=1 $(BIN)/python -m benchmarks $(SUITES)

clean:
	rm -rf .venv build dist *.egg-info workers/tilemul_workers/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt setup.py $(KERNEL_SOURCES) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/auditwheel: .venv/installed
	$(INSTALL) auditwheel patchelf
	touch $@

.venv/cuda: .venv/installed
	$(INSTALL) nvidia-cuda-nvrtc
	touch $@

.venv/zig: .venv/installed
	$(INSTALL) ziglang
	touch $@

.venv/peers: .venv/installed
	$(INSTALL) --requirement benchmarks/peers.txt
	touch $@
