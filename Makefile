PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints requirements.lock
COMPOSE = $(shell docker compose version >/dev/null 2>&1 && echo docker compose || echo docker-compose)

.PHONY: run install lock reference lint test test-full bench base-image images up compose-file protos

run: .venv/.base  ## Train the microgrid in the simulator
	@$(BIN)/squall run microgrid

install: .venv/.everything  ## Install squall with every extra and the development tools

# The lock file covers all platforms and Python 3.11 or later. UPGRADE=--upgrade updates each pin to the latest release.
lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate $(UPGRADE) \
		--all-extras --group dev pyproject.toml --output-file requirements.lock

reference: install  ## Regenerate the experiment file's JSON Schema and docs/reference.md
	$(BIN)/python -c "import squall.config.json_schema as s; print(s.format_schema(), end='')" >squall/squall/experiment.schema.json
	$(BIN)/python scripts/reference.py >docs/reference.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# Container tests depend on wall-clock timing, so they run serially.
test: lint
	$(BIN)/python -m compileall -q */squall*/
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not docker"
	$(BIN)/pytest -m "not slow and docker"

# The tests of real links measure latency, so they also run serially.
test-full: test
	$(BIN)/pytest -m slow tests/integration/processes/test_real_links.py
	$(BIN)/pytest -m slow -n 2 --dist loadfile --ignore tests/integration/processes/test_real_links.py

bench: install benchmarks/peers/.venv benchmarks/peers/sample-factory/.venv  ## Run the benchmarks, or a subset: ONLY="rounds cartpole"
	$(BIN)/python benchmarks/run.py $(ONLY)

benchmarks/peers/sample-factory/.venv: OVERRIDES = --overrides $<
benchmarks/peers/.venv benchmarks/peers/sample-factory/.venv: %/.venv: %/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@/bin/python --requirements $< $(OVERRIDES)

base-image:  ## Build substitute base images, on a host that cannot pull images
	scripts/base-image all

images:  ## Build the checkout's images before the first `up` or `make test`
	EXPERIMENT=ota scripts/base-image if-needed
	$(COMPOSE) build
	EXPERIMENT=ota $(COMPOSE) build

compose-file: install
	$(BIN)/python -c "import squall.deployment.compose as c; print(c.render_repository_compose_file(), end='')" >docker-compose.yml

up:  ## Train the microgrid, or the example in EXPERIMENT, with one container per node
	scripts/base-image if-needed
	$(COMPOSE) down
	$(COMPOSE) up --build

# The generator's version determines the minimum protobuf version that can import its output: see pyproject.toml.
protos: $(BIN)/uv
	$(BIN)/uv tool run --from grpcio-tools==1.71.0 python -m grpc_tools.protoc \
		-I protos --python_out=protos --pyi_out=protos protos/squall_protos/wire.proto

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.base: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.everything: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable ".[torch,gymnasium,box2d,pettingzoo,pyarrow,ray]" --group dev
	@touch $@ .venv/.base
