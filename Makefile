# Each target needs only Python 3.14 or later, and installs the rest in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
QUICK ?= --quick-compile
LOSS_TESTS = tests/registry tests/loss
CONTRACT_TESTS = tests/registry/test_contract.py tests/registry/test_sample_contract.py
GPU_TESTS = $(LOSS_TESTS) $(addprefix tests/,data metrics models objective training)

.PHONY: demo demo-field test test-quick test-gpu lint docs bench
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	$(BIN)/ratioflax train examples/diamonds.yaml

demo-field: $(VENV)/has-demo
	cd examples/darcy && $(abspath $(BIN))/python solver.py runs/fields.npz
	cd examples/darcy && $(abspath $(BIN))/ratioflax train config.yaml

# The losses' precision depends on XLA's optimised machine code, so their tests never use $(QUICK).
# On a single CPU device a loss is evaluated in blocks, so the contract suites run there too.
test: $(VENV)/has-test
	$(PYTEST) $(LOSS_TESTS)
	TEST_CPU_DEVICE_COUNT=1 $(PYTEST) --dist worksteal $(CONTRACT_TESTS)
	$(PYTEST) tests $(addprefix --ignore ,$(LOSS_TESTS)) $(QUICK)

test-quick: $(VENV)/has-test
	$(PYTEST) -m "not slow" $(LOSS_TESTS)
	$(PYTEST) -m "not slow" tests $(addprefix --ignore ,$(LOSS_TESTS)) $(QUICK)

# Install JAX's package for your GPU in the environment first. The flags make reductions
# deterministic, and keep float32 matrix products from being rounded to TF32.
test-gpu: $(VENV)/has-test
	TEST_PLATFORMS=cuda,cpu XLA_FLAGS=--xla_gpu_deterministic_ops=true \
	JAX_DEFAULT_MATMUL_PRECISION=highest XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) $(GPU_TESTS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
