PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: bench engines regress regress-small sweep test test-gpu test-oldest test-slow demo

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable '.[hf,tensorrt-rtx]' --group test
	touch $@

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# The oldest release of each dependency that pyproject.toml allows, in an environment of its own.
test-oldest: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--editable '.[hf,tensorrt-rtx]' --group test
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -n 2 --dist loadfile $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

test-slow: $(READY)
	$(BIN)/pytest -m slow

demo: $(READY)
	$(BIN)/hvexport build mixformer-b1 -o out/demo

# make bench DATA=folder [ARGS=wider]; benchmarks/cases.py shows the folder's layout
bench: $(READY)
	$(BIN)/pip install --quiet --group bench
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
