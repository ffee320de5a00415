MODEL  ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Write a Python function that checks whether a number is prime.
PYTHON ?= python3
BIN    := .venv/bin
READY  := .venv/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
OLDEST := .venv/oldest
SMALL_TESTS := (the_logits_are_within or change_no_bit or narrow_and_wide or drafts_change_nothing) and not rtx4090
DEVICE_SOURCES := $(shell find src tests benchmarks -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

.PHONY: run test test-slow test-oldest test-builds test-cards test-sanitizer lint format

run: $(READY)
	@$(BIN)/monolane generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 256

test: $(READY)
	$(PYTEST) -m "not slow and not more_builds"

# What starts a browser, a cluster or several processes, waits for a time limit, or simulates a rarer kernel.
test-slow: $(READY)
	$(PYTEST) -m slow

# What depends most on transformers, on the oldest version that pyproject.toml accepts and the Hub client that it needs.
# The newer client, which that one hides, registers a pytest plugin that would then fail to load.
test-oldest: $(OLDEST)/.ready
	PYTHONPATH="$(abspath $(OLDEST))" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist -m "not slow" \
		tests/checkpoint/test_folder.py tests/checkpoint/test_hub.py tests/check/test_drafts.py \
		tests/checkpoint/test_options.py tests/models/test_families.py tests/models/test_experts.py \
		tests/models/test_hybrids.py tests/models/test_deepseek_experts.py tests/models/test_deepseek_v4.py \
		tests/models/test_qwen4.py tests/laneformer/test_transformers_api.py tests/text/test_tokenizer.py \
		tests/text/test_tekken.py tests/text/test_kimi.py tests/text/test_template.py

# The builds for NVIDIA's other cards, and more for Hopper. They would take `make test` past ten minutes.
test-builds: $(READY)
	$(BIN)/pytest -n 2 -m more_builds tests/kernel/test_build.py tests/fused/test_build.py

# `make test` runs a few of the kernel's tests as other cards. This runs them all, and takes about 7 minutes on two cores.
test-cards: $(READY)
	MONOLANE_TEST_SIMULATORS="sim_as_mi300x sim_as_rtx4090" $(PYTEST) tests/kernel -k sim_as

# The kernel's small GPU tests of every family, under NVIDIA's checker of memory accesses. On import, cuda-bindings asks
# the driver for functions that it may not have, and each refusal would count as an error.
test-sanitizer: $(READY)
	compute-sanitizer --kernel-name kns=entry --report-api-errors no --error-exitcode 1 \
		$(BIN)/pytest -n 4 -m gpu tests/kernel -k "$(SMALL_TESTS)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(DEVICE_SOURCES)
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(DEVICE_SOURCES)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# The drafters' oracle. It pins the dependencies of its own benchmark, which would clash with ours.
	$(BIN)/pip install --quiet --no-deps dflash==0.1.0
	@touch $@

$(OLDEST)/.ready: $(READY)
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --target $(OLDEST) "transformers==$$(sed -n 's/.*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)"
	@touch $@
