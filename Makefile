# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WORKERS ?= auto
PYTEST = pytest -q -n $(WORKERS) --maxprocesses 4 --dist worksteal
GALLERY = train_digits saddle_and_plateau minibatch_drift adagrad_to_rmsprop no_tuning encoder \
	compare_storage bfloat16_weights a2c_cartpole gaussian_process valley
WITH_PEERS = resume_from_torch heat_equation burgers_equation

# The installs write no bytecode, so the first import must.
unexport PYTHONDONTWRITEBYTECODE
# The tests already use every core, so more threads would only spin.
test test-versioned test-oldest test-experiments test-peers: export OMP_NUM_THREADS = 1

.PHONY: demo test test-versioned test-oldest test-experiments test-processes test-peers test-wheel \
	lint bench gallery docs

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/has-examples $(VENV)/has-test
	$(BIN)/$(PYTEST) -m "not slow"

test-versioned: $(VENV)/has-examples $(VENV)/has-test
	$(BIN)/$(PYTEST) -m "versioned and not slow"

test-oldest: $(VENV)-oldest/ready
	$(VENV)-oldest/bin/$(PYTEST) -m "versioned and not slow"

test-experiments: $(VENV)/has-examples $(VENV)/has-test
	$(BIN)/$(PYTEST) tests/experiments
	$(BIN)/$(PYTEST) -m slow

test-processes: $(VENV)/has-examples $(VENV)/has-test
	$(BIN)/python tests/two_processes.py

test-peers: $(VENV)-peers/ready
	$(VENV)-peers/bin/$(PYTEST) tests/peers

test-wheel:
	place=$$(mktemp -d) && trap 'rm -rf "$$place"' EXIT && $(PYTHON) -m venv "$$place/venv" && \
	"$$place/venv/bin/pip" wheel -q --no-deps -w "$$place" . && \
	cp tests/train_with_wheel.py "$$place" && cd "$$place" && \
	venv/bin/pip install -q --no-compile *.whl && venv/bin/python train_with_wheel.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-examples $(VENV)/has-bench
	$(BIN)/python -m benchmarks.step_time $(ARGS)

gallery: $(VENV)/has-examples $(VENV)-peers/ready
	set -e; for name in $(GALLERY); do $(BIN)/python examples/$$name.py; done
	set -e; for name in $(WITH_PEERS); do $(VENV)-peers/bin/python examples/$$name.py; done
	cp $(GALLERY:%=out/%.png) $(WITH_PEERS:%=out/%.png) docs/pictures

docs: $(VENV)/has-docs
	$(BIN)/zensical build --strict

# Dependency groups need pip 25.1.
.PRECIOUS: %/has-pip
%/has-pip:
	$(PYTHON) -m venv $*
	$*/bin/pip install -q 'pip>=25.1'
	touch $@

INSTALL = $(@D)/bin/pip install -q --no-compile

$(VENV)/has-examples: pyproject.toml | $(VENV)/has-pip
	$(INSTALL) -e '.[examples]'
	touch $@

$(addprefix $(VENV)/has-,test lint bench docs): $(VENV)/has-%: pyproject.toml | $(VENV)/has-pip
	$(INSTALL) -e . --group $*
	touch $@

$(VENV)-oldest/ready: pyproject.toml | $(VENV)-oldest/has-pip
	$(INSTALL) -e '.[examples]' --group oldest
	touch $@

# timm asks for torchvision, which its optimizers do not use and which would replace our PyTorch.
$(VENV)-peers/ready: pyproject.toml | $(VENV)-peers/has-pip
	$(INSTALL) -e '.[examples]' --group peers
	$(INSTALL) --no-deps timm
	touch $@
