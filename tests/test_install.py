"""The wheel and the Registry's archive, each in an environment that holds only what it declares."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import av
import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from magictime_core import __version__
from tests.harness.comfyui import NEWEST, ROOT, require, serve, unavailable
from tests.harness.workflows import PROMPT, mini_graph

PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
INSTALLED_AS = {"magictime_core": "magictime_core", "nodes": "magictime_nodes", "training": "magictime_training"}


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def requirements(folder, name="requirements.txt"):
    lines = (folder / name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def needed(lines):
    """The installed distributions that these requirements bring, directly or not."""
    found, waiting = {}, [(Requirement(line), "") for line in lines]
    while waiting:
        wanted, asked_by = waiting.pop()
        if not wanted.marker or wanted.marker.evaluate({"extra": asked_by}):
            name = canonicalize_name(wanted.name)
            for extra in {"", *wanted.extras} - found.setdefault(name, set()):
                found[name].add(extra)
                waiting += [(Requirement(line), extra) for line in metadata.requires(name) or []]
    return [metadata.distribution(name) for name in found]


class Environment:
    """A new virtual environment. Its libraries are links to ours, because a second torch would take gigabytes."""

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        self.folder, self.scripts = folder, folder / ("Scripts" if os.name == "nt" else "bin")
        self.python = shutil.which("python", path=self.scripts)
        self.site = Path(self.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())

    def share(self, lines):
        for library in needed(lines):
            for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
                if not (link := self.site / name).is_symlink():
                    link.symlink_to(library.locate_file(name), library.locate_file(name).is_dir())

    def run(self, program, *arguments):
        return run(shutil.which(program, path=self.scripts), *arguments, cwd=self.folder)


def tracked(*options):
    if not (ROOT / ".git").exists():
        unavailable("This is not a Git checkout.")
    return {name for name in run("git", "ls-files", "-z", *options, cwd=ROOT).split("\0") if (ROOT / name).is_file()}


def copy(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)


def frames_in(video):
    with av.open(video) as container:
        return sum(1 for _ in container.decode(video=0))


def assert_comfyui_makes_a_clip(base, environment):
    graph, frames, _ = mini_graph(frames=4)
    scored = graph.add("MagicScoreClips", frames_per_clip=0, **{"clips.clip0": frames})
    chosen = graph.add("MagicFrameExtractor", video=scored, count=3, strategy="auto", seed=0)
    video = graph.add("CreateVideo", images=chosen, fps=8)
    graph.add("SaveVideo", video=video, filename_prefix="clip", format="mp4", codec="h264")
    with serve(NEWEST, base, python=environment.python) as server:
        assert [frames_in(file) for file in server.run(graph).files if file.suffix == ".mp4"] == [3]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    copy(tracked(), source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ".", cwd=source)
    return next(source.glob("*.whl"))


@pytest.fixture
def installed(wheel, tmp_path):
    """With no index to turn to, pip fails if it would replace torch or anything else."""
    environment = Environment(tmp_path / "environment")
    environment.share(PROJECT["dependencies"])
    options = ["--python", environment.python, "install", "--no-index", "--no-compile"]
    run(sys.executable, "-m", "pip", *options, wheel, cwd=tmp_path)
    return environment


def test_the_command_and_the_registry_give_the_packages_version(magictime):
    assert PROJECT["version"] == __version__
    assert magictime("--version").stdout == f"magictime {__version__}\n"


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.13"])
def test_the_tested_set_has_one_allowed_version_of_every_dependency(python):
    """If this fails, run `make constraints`."""
    system = {"python_version": python, "python_full_version": f"{python}.0"}
    pins = [Requirement(line) for line in requirements(ROOT, "constraints.txt")]  # which refuses pip's options
    assert not [pin for pin in pins if pin.url]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate(system)]
    for wanted in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]):
        found = [bound for pin in pins if pin.name == canonicalize_name(wanted.name) for bound in pin.specifier]
        assert [(bound.operator, bound.version in wanted.specifier) for bound in found] == [("==", True)], wanted


def test_the_package_keeps_open_ranges():
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert [bound.operator for bound in wanted.specifier] == [">="], wanted


def test_the_nodes_requirements_leave_torch_and_transformers_alone():
    assert set(requirements(ROOT)) <= set(PROJECT["dependencies"])
    brought = {canonicalize_name(library.name) for library in needed(requirements(ROOT))}
    assert not brought & {"torch", "numpy", "transformers", "tokenizers", "huggingface-hub"}


def test_no_dependency_asks_for_one_exact_torch():
    lines = [line for library in needed(PROJECT["dependencies"]) for line in library.requires or []]
    torches = [each for each in map(Requirement, lines + PROJECT["dependencies"]) if each.name == "torch"]
    always = [each for each in torches if not each.marker or each.marker.evaluate({"extra": ""})]
    assert {bound.operator for each in always for bound in each.specifier} == {">="}


def test_every_file_can_be_checked_out_on_windows_and_macos():
    names = tracked()
    assert len({name.lower() for name in names}) == len(names)
    assert not [name for name in names if set(name) & set('<>:"\\|?*') or len(name) > 120 or (ROOT / name).is_symlink()]


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_three_packages(wheel):
    sources = [name.split("/", 1) for name in tracked(*INSTALLED_AS)]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"{INSTALLED_AS[package]}/{rest}" for package, rest in sources}


@pytest.mark.slow
def test_the_wheels_two_commands_run(installed):
    installed.run("magictime", "generate", PROMPT, "--model", "mini", "--steps", "2", "--out", "clips/flower.mp4")
    assert frames_in(installed.folder / "clips/flower.mp4") == 16
    assert "flower" in installed.run(
        "magictime-train", "--model", "mini", "--data", "clips", "--caption", PROMPT, "--dry-run"
    )


@pytest.mark.slow
@pytest.mark.comfyui
def test_one_line_gives_comfyui_the_wheels_nodes(installed, tmp_path):
    require(NEWEST)
    installed.share(requirements(NEWEST))
    stub = tmp_path / "comfyui/custom_nodes/magictime/__init__.py"
    stub.parent.mkdir(parents=True)
    stub.write_text("from magictime_nodes import comfy_entrypoint\n")
    assert_comfyui_makes_a_clip(tmp_path / "comfyui", installed)


@pytest.mark.slow
@pytest.mark.comfyui
def test_the_registrys_files_work_under_any_folder_name(tmp_path):
    """A clone has these files and more."""
    require(NEWEST)
    pack = tmp_path / "comfyui/custom_nodes/My Päck.v1-x (main)"
    copy(tracked() - tracked("--cached", "--ignored", "--exclude-from=.comfyignore"), pack)
    environment = Environment(tmp_path / "environment")
    environment.share(requirements(NEWEST) + requirements(pack))
    assert not (pack / "tests").exists() and not (environment.site / "diffusers").exists()
    assert_comfyui_makes_a_clip(tmp_path / "comfyui", environment)
