PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest
FRAMEWORKS := .venv/frameworks
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
# Lets the environment in the folder $(1) import what is installed in .venv.
BORROW = $(BIN)/python -c '$(PRINT_PACKAGES)' > "$$($(1)/bin/python -c '$(PRINT_PACKAGES)')/borrowed.pth"
# Commands, a served search, builds, training, and the libraries that only one feature uses.
LOWEST_TESTS := \
	tests/cluster/cli/test_serve.py::test_a_cluster_and_its_index_give_the_same_hits \
	tests/cluster/training/test_driver.py::test_training_lowers_the_loss_and_reports_validation \
	tests/cluster/cli/test_flags.py tests/cluster/cli/test_quality.py \
	tests/cluster/build/test_buckets.py tests/coordinator/rpc/test_access.py \
	tests/coordinator/telemetry/test_telemetry.py tests/coordinator/web/test_api.py \
	tests/latefleet/corpus/test_documents.py tests/latefleet/encoder/test_checkpoint.py \
	tests/latefleet/encoder/test_pylate.py tests/latefleet/index/test_format.py \
	tests/latefleet/test_langchain.py

.PHONY: install demo test test-ci test-client test-frameworks test-lowest lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The drills, a real Ray job, killed processes, and indexes that overflow narrow integers.
test-ci: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m ci --durations 0

# The client's wheel in new environments, on the oldest and newest dependencies; and a Node.js client.
test-client: install
	$(BIN)/python -m pytest tests/latefleet/client/installed.py

# Kept out of .venv, since LangChain's tests bring pytest plugins that would load for every test.
$(FRAMEWORKS)/installed: .venv/installed
	$(PYTHON) -m venv --clear $(FRAMEWORKS)
	$(call BORROW,$(FRAMEWORKS))
	$(FRAMEWORKS)/bin/python -m pip install --quiet --constraint constraints.txt \
		dspy langchain-tests llama-index-core
	touch $@

test-frameworks: $(FRAMEWORKS)/installed
	PYTHONPATH="$(CURDIR)" $(FRAMEWORKS)/bin/python -m pytest tests/coordinator/web/test_frameworks.py

# The lowest versions that pyproject.toml allows. torch is too large to install twice, so its lower
# bound is the version in constraints.txt, and it is borrowed from .venv.
$(LOWEST)/installed: .venv/installed
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints.txt uv
	printf 'torch\ntriton\n' > $(LOWEST)/borrowed.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--excludes $(LOWEST)/borrowed.txt --requirements pyproject.toml --extra test
	$(call BORROW,$(LOWEST))
	touch $@

# The borrowed packages' pytest plugins must not load, and numba's cache holds one version.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python .ci/check_lower_bounds.py
	PYTHONPATH="$(CURDIR)" NUMBA_CACHE_DIR="$(CURDIR)/$(LOWEST)/numba" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(LOWEST)/bin/python -m pytest -p xdist.plugin --numprocesses 2 --dist loadfile \
		--disable-warnings $(LOWEST_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
