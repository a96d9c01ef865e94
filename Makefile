PYTHON ?= python3
DEMO := .venv-demo
VENV := .venv
OLDEST := .venv-oldest
# Where there is a driver, TensorFlow also needs the CUDA libraries.
CUDA := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),cuda)
PROGRAMS ?= 400
SEED ?= 0
MARKS ?= not thorough or share
WITH_CUDA := $(CUDA:%=,%)

# The tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-thorough test-all test-gpu-path test-replay test-peers test-oldest fuzz lint

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/mnist.py $(if $(CUDA),,--devices=cpu --virtual_devices=2)

# Three processes keep two cores busy, since many tests wait for processes of their own.
test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n 3 --dist loadfile --durations=10 -m "not thorough and not slow"

# These compile far more than they compute, so LLVM need not optimize for the CPU.
test-slow test-thorough: export XLA_FLAGS += --xla_backend_optimization_level=0 \
	--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1

test-slow: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup --durations=10 -m "slow and not thorough or share"

test-thorough: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup --durations=10 -m thorough

test-all: test
	$(MAKE) test-slow test-thorough test-oldest
	$(MAKE) test-gpu-path test-replay test-peers MARKS=

test-gpu-path: $(VENV)/installed
	$(VENV)/bin/python -m tests.null_driver --gpus=3 -- \
		$(VENV)/bin/python -m pytest -n 2 --durations=10 -m "$(MARKS)" tests/gpu_path

test-replay: $(VENV)/jax/installed
	PYTHONPATH=$(VENV)/jax $(VENV)/bin/python -m pytest -n 2 -m "$(MARKS)" \
		tests/training/test_xla_collectives.py

test-peers: $(VENV)/jax/installed $(VENV)/hub/installed
	PYTHONPATH=$(VENV)/jax:$(VENV)/hub $(VENV)/bin/python -m pytest -n 2 -m "$(MARKS)" \
		-k "keras_hub or on_jax" tests/training/test_generation.py tests/training/test_meshes.py

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -n 2 --dist loadfile -m core

FUZZ = $(VENV)/bin/python -m tests.fuzz --first=$(SEED) --programs=$(PROGRAMS)

fuzz: $(VENV)/installed
	$(FUZZ) --devices=2
	$(FUZZ) --rehearse
	$(FUZZ) --rehearse --xla
	$(FUZZ) --shard=optimizer
	$(FUZZ) --rehearse --shard=weights
	$(FUZZ) --rehearse --devices=4 --model_axis=2

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(DEMO)/installed: PACKAGES = -e '.[examples$(WITH_CUDA)]'
$(VENV)/installed: PACKAGES = -e '.[test$(WITH_CUDA)]'
$(OLDEST)/installed: PACKAGES = -e '.[test]' 'tensorflow==2.19.*' 'keras==3.10.*'

# JAX lies apart, or TensorFlow would import it in every process of the suite.
$(VENV)/jax/installed: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target=$(@D) \
		'jax==0.10.*' 'jaxlib==0.10.*'
	touch $@

# keras-hub does not import under Keras 3.16.
$(VENV)/hub/installed: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target=$(@D) \
		'keras==3.15.*' 'keras-hub==0.32.*' regex 'tokenizers<1'
	touch $@

%/installed: setup.cfg
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet $(PACKAGES)
	touch $@
