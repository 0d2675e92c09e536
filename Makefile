PYTHON ?= python3
PINS := -c constraints.txt

.PHONY: install quickstart pipeline test lint benchmark benchmark-roles

install: .venv/installed

# Add overrides with ARGS, as in: make quickstart ARGS="seed=1 output_dir=runs/seed-1"
quickstart: .venv/installed
	.venv/bin/rlhf train recipes/quickstart.yaml $(ARGS)

# SFT, a reward model and Hydra-PPO in a row. For real text: make pipeline REVIEWS="train.jsonl dev.jsonl"
pipeline: .venv/installed
	.venv/bin/python recipes/pipeline/make_data.py $(REVIEWS)
	.venv/bin/rlhf train recipes/pipeline/sft.yaml $(ARGS)
	.venv/bin/rlhf train recipes/pipeline/reward_model.yaml $(ARGS)
	.venv/bin/rlhf train recipes/pipeline/hydra_ppo.yaml $(ARGS)

# The models are tiny, so more processes help and more threads do not.
test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# TRL lives in an environment of its own, so that it never becomes a dependency.
benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks.step $(ARGS)

benchmark-roles: .venv/installed
	.venv/bin/python -m benchmarks.roles $(ARGS)

.venv/installed: PACKAGES := -e '.[dev]'
.venv-benchmark/installed: PACKAGES := -e . trl datasets

.venv/installed .venv-benchmark/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Use Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PINS) torch
	$(@D)/bin/pip install --quiet $(PINS) $(PACKAGES)
	touch $@
