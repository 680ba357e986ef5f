# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = pytest -q -n auto --maxprocesses 4 --dist worksteal
GALLERY = train_digits saddle_and_plateau minibatch_drift adagrad_to_rmsprop no_tuning encoder \
	compare_storage bfloat16_weights

.PHONY: demo test test-experiments test-processes test-peers test-oldest test-wheel lint bench \
	gallery docs

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/has-test
	$(BIN)/$(PYTEST)

test-experiments: $(VENV)/has-test
	$(BIN)/pytest -q tests/experiments

test-processes: $(VENV)/has-test
	$(BIN)/python tests/two_processes.py

test-peers: $(VENV)-peers/ready
	$(VENV)-peers/bin/$(PYTEST) tests/peers

test-oldest: $(VENV)-oldest/ready
	$(VENV)-oldest/bin/$(PYTEST)

test-wheel:
	place=$$(mktemp -d) && trap 'rm -rf "$$place"' EXIT && $(PYTHON) -m venv "$$place/venv" && \
	"$$place/venv/bin/pip" wheel -q --no-deps -w "$$place" . && \
	cp tests/train_with_wheel.py "$$place" && cd "$$place" && \
	venv/bin/pip install -q *.whl && venv/bin/python train_with_wheel.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/step_time.py $(ARGS)

gallery: $(VENV)/has-examples $(VENV)-peers/ready
	set -e; for name in $(GALLERY); do $(BIN)/python examples/$$name.py; done
	$(VENV)-peers/bin/python examples/resume_from_torch.py
	cp $(GALLERY:%=out/%.png) out/resume_from_torch.png docs/pictures

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

.PRECIOUS: %/pyvenv.cfg
%/pyvenv.cfg:
	$(PYTHON) -m venv $*

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

# timm asks for torchvision, which its optimizers do not use and which would replace our PyTorch.
$(VENV)-peers/ready: pyproject.toml | $(VENV)-peers/pyvenv.cfg
	$(@D)/bin/pip install -q -e '.[peers]'
	$(@D)/bin/pip install -q --no-deps timm
	touch $@

$(VENV)-oldest/ready: pyproject.toml | $(VENV)-oldest/pyvenv.cfg
	$(@D)/bin/pip install -q -e '.[test]' \
		$$(sed -n '/^dependencies/ { s/.*\[//; s/[]",]//g; s/>=/==/g; p; }' pyproject.toml)
	touch $@
