"""Imports point one way, and every library that is imported is declared."""

import ast
import sys
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = {"magictime_core", "nodes", "training"}
COMFYUI = {"comfy", "comfy_api", "comfy_extras", "folder_paths", "latent_preview"}
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml"}
WITH_TORCH = {"triton"}  # each torch brings the one version that fits it, where there is one


@cache
def imports(package):
    """(file, absolute name, whether it was written relatively) for every import, however deep in a function."""
    found = []
    for path in sorted((ROOT / package).rglob("*.py")):
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_bytes(), file, feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                found += [(file.as_posix(), alias.name, False) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                found += [(file.as_posix(), f"{module}.{alias.name}", node.level > 0) for alias in node.names]
    return found


def top(name):
    return name.partition(".")[0]


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_a_package_imports_itself_relatively_and_no_other_but_the_core(package):
    """Installed, `nodes` and `training` have other names; inside ComfyUI, `nodes` is the host's."""
    forbidden = {"benchmarks", "tests", "magictime_nodes", "magictime_training", "nodes", "training", package}
    wrong = {(file, name) for file, name, relative in imports(package) if not relative and top(name) in forbidden}
    assert wrong <= {("training/run.py", "training.cli.main")}  # a script cannot import relatively


LAYERS = [
    {"errors", "__version__"},
    {"util"},
    {"diffusion", "ops", "video"},
    {"weights", "mini"},
    {"backbones"},
    {"pipeline"},
    {"comfyui", "dataset", "evaluation"},
    {"cli"},
]


def test_the_core_imports_only_from_the_layers_below():
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    pairs = {
        (file, Path(file).parts[1].removesuffix(".py"), name.split(".")[1])
        for file, name, _ in imports("magictime_core")
        if top(name) == "magictime_core" and file != "magictime_core/__init__.py"
    }
    assert not [(file, used) for file, user, used in pairs if user != used and level[used] >= level[user]]
    assert {path.name for path in (ROOT / "magictime_core").glob("*.py")} == {"__init__.py", "errors.py"}


@pytest.mark.parametrize("package", ["magictime_core", "training"])
def test_only_the_comfyui_folder_depends_on_comfyui(package):
    outside = [(file, name) for file, name, _ in imports(package) if not file.startswith("magictime_core/comfyui/")]
    assert not [(f, name) for f, name in outside if top(name) in COMFYUI or name.startswith("magictime_core.comfyui.")]


@pytest.mark.parametrize("package", ["magictime_core", "nodes"])
def test_nothing_that_comfyui_runs_depends_on_the_command_line(package):
    """ComfyUI may lack typer and rich."""
    outside = [(file, name) for file, name, _ in imports(package) if not file.startswith("magictime_core/cli/")]
    assert not [(f, name) for f, name in outside if top(name) in {"typer", "rich"} or ".cli." in name]


def test_every_imported_library_is_declared():
    project = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = {Requirement(line).name.replace("_", "-") for line in project["dependencies"] + extras}
    imported = {top(name) for package in PACKAGES for _, name, _ in imports(package)}
    libraries = imported - sys.stdlib_module_names - PACKAGES - COMFYUI - WITH_TORCH
    used = {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in libraries}
    assert "torch" in used and used - declared == set()
