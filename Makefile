# Each target works alone on a fresh machine. Everything is installed under .venv.

PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
COMFYUI := $(or $(COMFYUI_PATH),.venv/ComfyUI)
NEWEST := 0.30.0
OLDEST := 0.20.1

# The tests start ComfyUI and the command many times, and each start would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint

demo: .venv/installed  ## write demo.mp4 with the bundled model
	$(BIN)/magictime generate "a red flower blooms" --model mini --out demo.mp4 --overwrite

test: .venv/installed-comfyui  ## run every test, against two real ComfyUIs
	$(BIN)/python -m pytest $(ARGS)

quick: .venv/installed-dev  ## run the tests that take no time and need no ComfyUI
	$(BIN)/python -m pytest -m "not slow and not comfyui" $(ARGS)

lint: .venv/installed-dev  ## check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch .venv/installed $@

# One resolution for both, so that torch, torchvision and torchaudio match.
.venv/installed-comfyui: pyproject.toml | $(COMFYUI)/main.py $(COMFYUI)-oldest/main.py
	$(BIN)/python -m pip install --quiet --editable ".[dev]" --requirement $(COMFYUI)/requirements.txt
	touch .venv/installed .venv/installed-dev $@

$(COMFYUI)/main.py: | .venv/pyvenv.cfg
	$(BIN)/python tests/harness/fetch_comfyui.py $(NEWEST) $(@D)

$(COMFYUI)-oldest/main.py: | .venv/pyvenv.cfg
	$(BIN)/python tests/harness/fetch_comfyui.py $(OLDEST) $(@D)
