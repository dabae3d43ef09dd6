# Every target sets up what it needs. ARGS goes to the command that the target runs.
VENV ?= .venv
BENCH_VENV ?= .venv-bench
DOCS_VENV ?= .venv-docs
JOBS ?= 4
EVERYTHING = --editable '.[async,dashboard,django,flask,otel,pydantic-ai,testing]' --group dev --group agents
# What leans most on the libraries, and enough of the engine to run each kind of statement.
QUICK_SHARE = tests/db/test_engines.py tests/values/test_round_trips.py tests/services/test_plans.py \
	tests/runtime/replay/test_steps.py

.PHONY: help demo test test-all test-lowest lint docs chaos rehearsal bench lint-bench matrix dev-venv bench-venv

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-11s %s\n", $$1, $$2 }' Makefile

demo: ## Kill a worker half-way through some orders and watch another finish them
	@scripts/venv $(VENV) --editable .
	@scripts/postgres $(VENV)
	@$(VENV)/bin/durable demo $(ARGS)

test: SELECTED = -m 'not slow'
test: test-all ## Run the tests, except for the slowest

test-all: dev-venv ## Run every test
	@scripts/postgres $(VENV)
	@scripts/test-tools
	@# Many tests start a process, which would otherwise compile all that it imports.
	PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest -n $(JOBS) $(SELECTED) $(ARGS)

test-lowest: ## Run a quick share of the tests on the lowest declared versions
	ONLY=lowest scripts/matrix -n $(JOBS) -m 'not slow' $(QUICK_SHARE) $(ARGS)

lint: dev-venv ## Check style, types and layers
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: ## Build the manual as a searchable site, in site/
	@scripts/venv $(DOCS_VENV) --group docs
	PATH="$(abspath $(DOCS_VENV))/bin:$$PATH" mkdocs build --strict
	@echo "To read and search it: python3 -m http.server --bind 127.0.0.1 --directory site"

chaos: dev-venv ## Run workflows while workers and the server are killed
	@scripts/postgres $(VENV)
	$(VENV)/bin/python -m tests.chaos $(ARGS)

rehearsal: dev-venv ## Upgrade from the last release while its callers and workers are busy
	@scripts/postgres $(VENV)
	$(VENV)/bin/python -m tests.upgrade.rehearsal $(ARGS)

bench: bench-venv ## Measure durable beside its peers
	@scripts/postgres $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

lint-bench: dev-venv bench-venv ## Check the benchmarks' types, which needs the peers
	$(VENV)/bin/mypy --python-executable $(BENCH_VENV)/bin/python --cache-dir $(BENCH_VENV)/mypy benchmarks

matrix: ## Run the tests from the lowest declared versions to the newest
	@scripts/test-tools
	scripts/matrix -n $(JOBS) $(ARGS)

dev-venv:
	@scripts/venv $(VENV) $(EVERYTHING)

bench-venv:
	@scripts/venv $(BENCH_VENV) --editable '.[dashboard]' --group peers
