name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # ComfyUI and the hub change while we do not
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # a torch without CUDA

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ComfyUI ${{ matrix.comfyui }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10", comfyui: v0.30.0, pins: constraints.txt }
          - { os: ubuntu-latest, python: "3.13", comfyui: master, pins: "" } # the newest of everything
          - { os: windows-latest, python: "3.12", comfyui: v0.30.0, pins: constraints.txt }
          - { os: macos-latest, python: "3.12", comfyui: v0.30.0, pins: constraints.txt }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with: { repository: Comfy-Org/ComfyUI, ref: "${{ matrix.comfyui }}", path: .venv/ComfyUI }
      - uses: actions/checkout@v4
        with: { repository: Comfy-Org/ComfyUI, ref: v0.20.1, path: .venv/ComfyUI-oldest }
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Get FFmpeg
        run: |
          case "$RUNNER_OS" in
            Linux) sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends ffmpeg ;;
            macOS) brew install ffmpeg ;;
            Windows) choco install ffmpeg --yes --no-progress ;;
          esac
      - run: python -m pip install --editable ".[dev]" --requirement .venv/ComfyUI/requirements.txt
        env:
          PIP_CONSTRAINT: ${{ matrix.pins }}
      - run: python -m pytest -ra -n 2 --ignore tests/test_release.py
      - name: Check style and types
        if: matrix.os == 'ubuntu-latest' && matrix.pins && !cancelled()
        run: ruff check . && ruff format --check . && mypy

  oldest:
    name: The oldest libraries
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends ffmpeg
      - run: make oldest TORCH=1 ARGS=-ra

  release:
    name: The authors' weights
    if: github.event_name != 'pull_request' # it downloads about 9 GB
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[dev]" --constraint constraints.txt
      # The tests skip when the hub refuses. This step fails instead.
      - run: magictime download
      - run: python -m pytest -ra tests/test_release.py
      - name: Make a small clip to look at
        run: >
          magictime generate "Time-lapse of a red rose opening, from a tight bud to full bloom"
          --size 256x256 --steps 15 --seed 1 --out release.mp4
      - uses: actions/upload-artifact@v4
        with: { name: release-clip, path: release.mp4 }
