MODEL ?= google-t5/t5-small
PYTHON ?= python3
NAME := $(shell basename -- '$(subst ','\'',$(MODEL))')
BUNDLE ?= out/$(NAME)
WORK ?= $(BUNDLE).work
PROMPT ?= translate English to German: The weather is lovely today.

# Values reach the shell as variables, so that quotes and spaces in them stay text.
override PROMPT := $(value PROMPT)
export MODEL DATA VRAM WEIGHTS BUNDLE WORK PROMPT

BIN := .venv/bin
READY := .venv/.ready
# Newer drivers print `CUDA UMD Version`.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[ A-Z]* Version: *\([0-9]*\).*/\1/p')
# CUDA 13 has dropped cards under compute capability 7.5, though their driver still reports it.
OLD_CARD := $(if $(CUDA),$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader | awk '$$1 < 7.5'))
# CuPy's wheel for AMD needs ROCm 7.
ROCM := $(and $(shell rocminfo 2>/dev/null | grep -m 1 gfx),$(filter 7.%,$(shell hipconfig --version 2>/dev/null)))
EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA))$(OLD_CARD),cuda12,cuda13),$(if $(ROCM),rocm,cuda-check))
# With a driver, === rules out a CPU build of torch. The tested torch needs CUDA 13, so CUDA 12
# takes an earlier one, with the NVRTC that it asks for.
PINS_cuda13 := s/^torch==/torch===/
PINS_cuda12 := s/^torch==.*/torch===2.9.1/; /nvrtc/d
INSTALL := $(BIN)/python -m pip install --quiet --constraint .venv/constraints.txt --editable
HOTCOLD := $(BIN)/hotcold
WITH_DATA := $(if $(DATA),--data "$$DATA")
WITH_BUDGET := $(if $(VRAM),--vram-budget "$$VRAM") $(if $(WEIGHTS),--weights "$$WEIGHTS")
SYNTHETIC := --synthetic 7b $(if $(WEIGHTS),--weights "$$WEIGHTS")
BENCHED := $(if $(filter-out file,$(origin MODEL) $(origin BUNDLE)),"$$BUNDLE" $(WITH_DATA),$(SYNTHETIC))

.PHONY: help setup demo plan prepare trace train solve bundle run eval inspect bench hardware test test-gpu lint
.PHONY: report finetune chat serve test-page test-load test-granite test-smollm3 test-all test-real-size
.PHONY: test-tool-calls test-templates test-clients test-windows bench-kernels
.PHONY: test-configs test-gguf test-processors bench-prepare bench-kv bench-adapt bench-first-answer bench-prompt-cache bench-speculation

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile
	@echo
	@echo '  MODEL    a hub name or a folder (google-t5/t5-small)'
	@echo '  DATA     a file, folder or hub dataset (built-in text; eval needs one)'
	@echo '  VRAM     a budget such as 8GiB'
	@echo '  WEIGHTS  f16, q8_0, q4_0, nl4, nl3, nl2, mixed or mxfp4'
	@echo '  PROMPT   the text for run'
	@echo '  BUNDLE   where the bundle goes (out/NAME); WORK, its stages (BUNDLE.work)'
	@echo '  PEER     engines for bench to compare with: llama.cpp transformers'
	@echo '  ARGS     more options for the command'

setup: $(READY) ## Create .venv with the tested versions

$(READY): pyproject.toml constraints.txt $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	sed '$(PINS_$(EXTRA))' constraints.txt > .venv/constraints.txt
	$(INSTALL) '.[dev,$(EXTRA)]'
	touch $@

demo: $(READY) ## Prepare MODEL, run it, and show its quality, speed and placement
	$(HOTCOLD) demo "$$MODEL" -o "$$BUNDLE" $(WITH_DATA) $(WITH_BUDGET) $(ARGS)

plan: $(READY) ## Say whether MODEL is supported, and what preparing it takes and gains
	$(HOTCOLD) plan "$$MODEL" $(WITH_BUDGET) $(ARGS)

prepare: $(READY) ## Trace, train, solve and bundle
	$(HOTCOLD) prepare "$$MODEL" -o "$$BUNDLE" -w "$$WORK" $(WITH_DATA) $(WITH_BUDGET) $(ARGS)

finetune: $(READY) ## Convert MODEL to ReLU, into out/NAME-relu
	$(HOTCOLD) finetune "$$MODEL" -o "$$BUNDLE-relu" $(WITH_DATA) $(ARGS)

trace: $(READY) ## Record which neurons fire on DATA
	$(HOTCOLD) trace "$$MODEL" -w "$$WORK" $(WITH_DATA) $(ARGS)

train: $(READY) ## Fit predictors and thresholds
	$(HOTCOLD) train "$$WORK" $(ARGS)

solve: $(READY) ## Place the model within VRAM, as WEIGHTS
	$(HOTCOLD) solve "$$WORK" $(WITH_BUDGET) $(ARGS)

bundle: $(READY) ## Write the bundle; given VRAM or WEIGHTS, first solve anew with just those
	$(if $(VRAM)$(WEIGHTS),$(HOTCOLD) solve "$$WORK" $(WITH_BUDGET))
	$(HOTCOLD) bundle "$$WORK" -o "$$BUNDLE" $(ARGS)

run: $(READY) ## Continue PROMPT
	$(HOTCOLD) generate "$$BUNDLE" -p "$$PROMPT" $(ARGS)

chat: $(READY) ## Talk to the bundle in the terminal
	$(HOTCOLD) chat "$$BUNDLE" $(ARGS)

serve: $(READY) ## Serve the bundle at http://127.0.0.1:8080
	$(HOTCOLD) serve "$$BUNDLE" $(ARGS)

eval: $(READY) ## Score sparse against dense on DATA
	$(if $(DATA),,$(error Give the text to score, as in: make eval DATA=test.txt))
	$(HOTCOLD) eval "$$BUNDLE" $(WITH_DATA) $(ARGS)

inspect: $(READY) ## Describe the bundle
	$(HOTCOLD) inspect "$$BUNDLE" $(ARGS)

report: $(READY) ## Draw the bundle's sparsity, placement and VRAM needs, as BUNDLE.html
	$(HOTCOLD) report "$$BUNDLE" $(if $(VRAM),--vram-budget "$$VRAM") $(ARGS)

bench: $(READY) ## Measure speed: of BUNDLE if MODEL or BUNDLE is given, else of a synthetic 7B
	$(if $(filter llama.cpp,$(PEER)),$(INSTALL) '.[bench]')
	$(HOTCOLD) bench $(BENCHED) $(addprefix --peer ,$(PEER)) $(ARGS)

bench-kv: $(READY) ## Race BUNDLE's 8-bit KV cache against float16, 4,096 tokens into the text DATA
	$(BIN)/python tests/live/kv_cache.py "$$BUNDLE" "$$DATA"

bench-kernels: $(READY) ## Time the CPU kernels alone: each format, scattered rows, prompts, preparing
	$(BIN)/python tests/live/kernel_rates.py

bench-prepare: $(READY) ## Race `demo` and `prepare` against the first release, and score both on DATA
	$(if $(DATA),,$(error Give the text to score, as in: make bench-prepare DATA=test.txt))
	$(BIN)/python tests/live/prepare_speed.py "$$DATA" $(ARGS)

bench-first-answer: $(READY) ## Time `hotcold run` on SmolLM2-1.7B, the first time and after that
	$(BIN)/python tests/live/first_answer.py $(ARGS)

bench-adapt: $(READY) ## Count the mixture BUNDLE's bytes from the slow tier, fixed and adaptive
	$(BIN)/python tests/live/adapting.py "$$BUNDLE"

bench-prompt-cache: $(READY) ## Time BUNDLE's first token after 4,000, before and after a restart
	$(BIN)/python tests/live/prompt_cache_speed.py "$$BUNDLE" $(ARGS)

bench-speculation: $(READY) ## Race BUNDLE with and without speculation, copying and writing freely
	$(BIN)/python tests/live/speculation_speed.py "$$BUNDLE" $(ARGS)

hardware: $(READY) ## Measure this machine, as a profile for --hardware
	$(HOTCOLD) hardware $(ARGS)

test-gpu: $(READY) ## Check and time a GPU, offline; ARGS takes --step NAME and --rehearse
	$(BIN)/python tests/live/gpu_report.py $(ARGS)

test-page: $(READY) ## Try the chat page in headless Chromium, and save out/page.png
	$(INSTALL) '.[page-test]'
	$(BIN)/python -m pytest -q tests/live/in_browser.py $(ARGS)

test-tool-calls: $(READY) ## Score the readers of tool calls on canitoolcall's cases
	$(INSTALL) '.[tool-test]'
	$(BIN)/python tests/live/tool_call_cases.py

test-templates: $(READY) ## Take each TEMPLATES/*.jinja through a conversation with tools
	PYTHONPATH=tests/support $(BIN)/python tests/live/real_templates.py "$(TEMPLATES)"

test-clients: $(READY) ## Point Codex, aider and Open WebUI, if on PATH, at a server of BUNDLE
	$(INSTALL) '.[page-test]'
	CLIENTS_BUNDLE="$$BUNDLE" $(BIN)/python -m pytest -q -s tests/live/real_clients.py $(ARGS)

test-load: $(READY) ## Send 1,000 mixed requests from 16 clients to a server of BUNDLE
	$(BIN)/python tests/support/under_load.py "$$BUNDLE" $(ARGS)

test-granite: $(READY) ## Compare two published Granite models with transformers (a 3.4 GB download)
	$(BIN)/python -m pytest -q -s tests/live/real_checkpoints.py -k granite $(ARGS)

test-smollm3: $(READY) ## The same for SmolLM3-3B (a 6.2 GB download)
	$(BIN)/python -m pytest -q -s tests/live/real_checkpoints.py -k SmolLM3 $(ARGS)

test-all: ## Run the tests with every family, format and GPU target, where `test` takes a few
	HOTCOLD_TEST_ALL=1 $(MAKE) test

test-real-size: $(READY) ## Prepare and run two layers of GPT-OSS-120B's shape (17 GB in out/)
	PYTHONPATH=tests/support $(BIN)/python tests/live/real_size.py out/real-size $(ARGS)

test-configs: $(READY) ## Plan each CONFIGS/*/config.json, and count its parameters beside transformers
	PYTHONPATH=tests/support $(BIN)/python tests/live/real_configs.py "$(CONFIGS)"

test-gguf: $(READY) ## Check GGUF files that llama.cpp's CONVERTER makes against llama.cpp itself
	$(INSTALL) '.[bench]'
	$(BIN)/python tests/live/real_gguf.py "$(CONVERTER)" $(ARGS)

test-processors: $(READY) ## Emulate the VNNI and ARM kernels (needs qemu-user and gcc-aarch64-linux-gnu)
	for name in avx-vnni avx512-vnni arm-sdot; do \
		$(BIN)/python tests/live/other_processors.py $$name || exit 1; done

test-windows: $(READY) ## Run the runtime's tests under Wine (needs wine, mingw's gcc and micromamba)
	PYTHONPATH=tests/live $(BIN)/python -m windows $(ARGS)

test: $(READY) ## Run the tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

# mypy cannot follow the mapping of folders to `hotcold.*`, so it gets a tree of links.
lint: $(READY) ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing && mkdir -p build/typing/hotcold
	for folder in cli pipeline predictors data runtime solver; do \
		ln -s ../../../$$folder build/typing/hotcold/; done
	MYPYPATH=build/typing $(BIN)/mypy -p hotcold
