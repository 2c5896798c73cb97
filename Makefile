PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
INSTALL := $(BIN)/uv pip install --quiet --python
ARM := .venv-arm

# uv installs no bytecode, so without a cache each process would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo engines lint regress regress-small sweep
.PHONY: test test-arm test-gpu test-oldest test-slow

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) .venv --editable '.[hf,tensorrt-rtx]' --group test
	touch $@

$(ARM)/python: tests/emulated_arm.py
	rm -rf $(ARM)
	$(PYTHON) tests/emulated_arm.py $(ARM)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY) lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# The oldest release of each dependency that pyproject.toml allows, in an environment of its own.
test-oldest: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(INSTALL) .venv-oldest --resolution lowest-direct --editable '.[hf,tensorrt-rtx]' --group test
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist loadfile $(ARGS)

# Every candidate of a small bundle, on an emulated Cortex-A72 and A76. It needs x86-64 Debian.
test-arm: $(READY) $(ARM)/python
	HVEXPORT_TEST_ARM_ROOT=$(abspath $(ARM)) $(BIN)/pytest -m 'not gpu' -k 'test_arm or emulation' \
		tests/devices tests/kernels $(ARGS)

# Uses the TensorRT or TensorRT-RTX that $(PYTHON) has, such as JetPack's, and installs TensorRT
# only if it has neither. The test's other packages go into a folder of their own.
HAS_TENSORRT = $(PYTHON) -c 'import sys; from importlib.util import find_spec; \
	sys.exit(not any(map(find_spec, ("tensorrt", "tensorrt_rtx"))))'
test-gpu:
	rm -rf .venv-gpu
	$(PYTHON) -m pip install --quiet --target .venv-gpu \
		filelock hypothesis onnx onnxruntime openvino pillow pytest \
		$(shell $(HAS_TENSORRT) || echo tensorrt cuda-bindings)
	PYTHONPATH=.venv-gpu$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest -m gpu \
		tests/runtime/backends/test_tensorrt_run.py $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

demo: $(READY)
	$(BIN)/hvexport build mixformer-b1 -o out/demo

# make bench DATA=folder [ARGS=wider]; benchmarks/cases.py shows the folder's layout
bench: $(READY)
	$(INSTALL) .venv --group bench
	$(BIN)/python benchmarks/speed.py $(or $(DATA),$(HVEXPORT_TEST_DATA),$(error give DATA=folder)) $(ARGS)

engines: $(READY)
	$(BIN)/python benchmarks/engines.py $(ARGS)

# A subset: make sweep ARGS="swin maxvit"
sweep: $(READY)
	$(BIN)/python benchmarks/sweep.py $(ARGS)

# After a change that is meant: make regress ARGS=--update
regress: $(READY)
	$(BIN)/hvexport check models $(ARGS)

regress-small: $(READY)
	$(BIN)/hvexport check models/mixformer-b0.toml models/hat-net-tiny.toml $(ARGS)
