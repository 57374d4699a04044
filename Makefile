# Each target works alone on a fresh machine. Everything is installed under .venv, in the versions of constraints.txt.

PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
COMFYUI := $(or $(COMFYUI_PATH),.venv/ComfyUI)
NEWEST := 0.30.0
OLDEST := 0.20.1

# Python compiles a module once, when it is first imported. pip would compile the many that never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# One worker for each core. Each has its own torch and ComfyUI, so more than four gain little and need much memory.
WORKERS ?= logical
PYTEST := -m pytest -n $(WORKERS) --maxprocesses 4
QUICK := -m "not slow and not comfyui"

# $(call demo,PYTHON,CLIP)
define demo
$(1) -m magictime_core.cli generate "a red flower blooms" --model mini --out $(2) --overwrite
$(1) -m magictime_core.cli evaluate $(2)
endef

.PHONY: demo test quick gpu lint newest oldest constraints

demo: .venv/installed  ## write demo.mp4 with the bundled model, then read it back and score it
	$(call demo,$(BIN)/python,demo.mp4)

test: .venv/installed-comfyui  ## run every test, against two real ComfyUIs
	$(BIN)/python $(PYTEST) $(ARGS)

quick: .venv/installed-dev  ## run the tests that take no time and need no ComfyUI
	$(BIN)/python $(PYTEST) $(QUICK) $(ARGS)

gpu: .venv/installed-dev  ## check this machine's graphics card in ten minutes; ARGS=--rehearse tries it on the CPU
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: .venv/installed-dev  ## check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

newest oldest: .venv/installed-dev  ## run the demo and the quick tests on other releases; TORCH=1 changes torch too
	$(BIN)/python tests/harness/libraries.py $@ .venv/$@ $(if $(TORCH),--with-torch)
	$(call demo,.venv/$@/$(SCRIPTS)/python,.venv/$@/demo.mp4)
	.venv/$@/$(SCRIPTS)/python $(PYTEST) $(QUICK) $(ARGS)

# ComfyUI pins its own packages, and torch its CUDA libraries.
constraints: | $(COMFYUI)/main.py  ## bring constraints.txt in line with pyproject.toml; ARGS=--upgrade moves every pin
	$(BIN)/python -m pip install --quiet uv
	cp constraints.txt .venv/resolved.txt
	$(BIN)/uv pip compile pyproject.toml $(COMFYUI)/requirements.txt --extra dev --universal --python-version 3.10 \
		--quiet --no-header --no-annotate --output-file .venv/resolved.txt $(ARGS)
	echo '# The tested versions, which the Makefile installs. Written by `make constraints`.' > constraints.txt
	grep -Ev '^(comfy|cuda-|nvidia-|triton)' .venv/resolved.txt >> constraints.txt

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --editable ".[dev]"
	touch .venv/installed $@

# One resolution for both, so that torch, torchvision and torchaudio match.
.venv/installed-comfyui: pyproject.toml constraints.txt | $(COMFYUI)/main.py $(COMFYUI)-oldest/main.py
	$(INSTALL) --editable ".[dev]" --requirement $(COMFYUI)/requirements.txt
	touch .venv/installed .venv/installed-dev $@

$(COMFYUI)/main.py: | .venv/pyvenv.cfg
	$(BIN)/python tests/harness/fetch_comfyui.py $(NEWEST) $(@D)

$(COMFYUI)-oldest/main.py: | .venv/pyvenv.cfg
	$(BIN)/python tests/harness/fetch_comfyui.py $(OLDEST) $(@D)
