# Needs only Python and make: uv is fetched into .tools/ if it is missing, and installs the rest from the lock.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --locked
BENCHMARKS := episode unstack rendering physics invert tracking ragged scale slide sbibm leaks robots training perception long-tests

.PHONY: install demo test test-jax lint benchmarks gpu

install: | $(UV)
	$(UV) sync --locked

demo: | $(UV)  ## Simulate a batch, and draw runs/demo/animation.gif and contact_sheet.png.
	$(RUN) worldmodel simulate demo --episodes 256 --out runs/demo --overwrite
	$(RUN) worldmodel show runs/demo

test: | $(UV)
	$(RUN) pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup --no-loadscope-reorder --durations=20 $(TESTS)

test-jax:  ## What leans on jax's internals (the host call, the program cache, the time loop), and ArviZ's newer line.
	$(MAKE) test TESTS="tests/batching/test_host.py tests/runtime/test_programs.py tests/runtime/test_cache.py \
		tests/released tests/episode/test_rollout_handlers.py tests/inference/test_arviz.py \
		-k 'not (SVI or a_filter or calibrate_and_methods or own_samplers or hash_seeds)'"

lint: | $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

benchmarks:  ## About three hours. One that fails does not stop the rest.
	$(MAKE) --keep-going --jobs=1 $(BENCHMARKS:%=benchmark-%)

benchmark-sbibm: | $(UV)
	$(if $(WORLDMODEL_DATA),$(RUN) --with scikit-learn python benchmarks/sbibm.py,@echo "sbibm.py needs WORLDMODEL_DATA")

benchmark-robots: | $(UV)
	$(RUN) --with example-robot-data python benchmarks/robots.py

benchmark-long-tests:
	$(MAKE) test TESTS="-m long"

benchmark-physics: | $(UV)  # on one core, which is all that its peers use
	$(if $(shell command -v taskset),taskset -c 0) $(RUN) python benchmarks/physics.py

benchmark-%: | $(UV)
	$(RUN) python benchmarks/$*.py

gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: | $(UV)  ## Install JAX's CUDA build, compare the GPU with the CPU, and time simulation, inference and a robot.
	$(RUN) --extra cuda pytest --numprocesses=auto --maxprocesses=4 -m gpu tests/gpu
	$(RUN) --extra cuda python benchmarks/gpu.py

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || ($(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv)
