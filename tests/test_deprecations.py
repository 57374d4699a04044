"""The check in harness/deprecations.py, tried on a made-up pack and library."""

import subprocess
import sys

from tests.harness.comfyui import ROOT

FILES = {
    "library.py": """
import warnings

def old(category=DeprecationWarning):
    warnings.warn("old() is deprecated", category, stacklevel=2)

def current():
    old()
""",
    "diffusers/__init__.py": """
from .utils.deprecation_utils import deprecate

def old():
    deprecate()

def current():
    old()
""",
    "diffusers/utils/deprecation_utils.py": """
import warnings

def deprecate():
    warnings.warn("gone soon", FutureWarning, stacklevel=2)
""",
    "custom_nodes/pack.py": """
def call(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        pass
""",
    "test_calls.py": """
import subprocess, sys, pytest

IMPORTS = "import diffusers, library; from custom_nodes.pack import call; "
CALLS = {
    "ours": "call(library.old)",
    "ours_as_torch_warns": "call(library.old, UserWarning)",
    "ours_as_diffusers_warns": "call(diffusers.old)",
    "theirs": "call(library.current); call(diffusers.current)",
}

@pytest.mark.parametrize("name", CALLS)
def test_here(name):
    exec(IMPORTS + CALLS[name])

@pytest.mark.parametrize("name", CALLS)
def test_elsewhere(name):
    subprocess.run([sys.executable, "-c", IMPORTS + CALLS[name]], check=True)
""",
}


def test_only_our_own_deprecated_calls_fail_a_test_in_any_process(tmp_path, monkeypatch):
    for name, code in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    start = f"import sys; sys.path.insert(1, {str(ROOT)!r}); import pytest; pytest.main()"
    command = [sys.executable, "-c", start, "--disable-plugin-autoload", "-p", "tests.harness.deprecations", "-rA"]
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    passed = [line.partition("::")[2] for line in printed.splitlines() if line.startswith("PASSED")]
    assert passed == ["test_here[theirs]", "test_elsewhere[theirs]"] and "6 failed" in printed, printed
    assert "pack.py:4: DeprecationWarning: old() is deprecated" in printed
