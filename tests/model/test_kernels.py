"""Triton's interpreter is chosen when Triton is imported, so these checks need processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def run_checks(name, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name(name)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_kernels_match_their_torch_twins():
    run_checks("kernel_checks.py", TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


def test_kernels_compile_for_consumer_cards_and_fit_their_shared_memory():
    run_checks("card_checks.py", TRITON_INTERPRET="0")
