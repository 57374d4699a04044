"""Make an environment with the oldest or the newest libraries that we allow: `python libraries.py AGE FOLDER`.

It is an overlay on the environment that runs this script, which stays as it is. Only what differs is installed, and
torch, which takes gigabytes, is shared unless `--with-torch` is given.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import tomli
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
TORCH = {"torch", "torchvision", "torchaudio"}  # torch itself pins Triton and the CUDA libraries


def lower_bounds():
    """{library: the oldest version that the package allows}."""
    wanted = map(Requirement, PROJECT["dependencies"])
    return {each.name: bound.version for each in wanted for bound in each.specifier if bound.operator == ">="}


def overlay(folder):
    """A new environment that finds here whatever it does not have itself. Returns its Python."""
    venv.create(folder, clear=(folder / "pyvenv.cfg").exists(), symlinks=os.name != "nt")
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    shared = [path for path in sys.path if path.endswith("site-packages")]
    lines = [f"import site; site.addsitedir({path!a})\n" for path in shared]
    (own / "shared.pth").write_text("".join(lines), encoding="ascii")
    return shutil.which("python", path=folder / ("Scripts" if os.name == "nt" else "bin"))


def install(age, folder, with_torch):
    versions = lower_bounds() if age == "oldest" else {}
    if not with_torch:
        versions |= {each.name: each.version for each in metadata.distributions() if each.name in TORCH}
    wanted = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]
    if age == "oldest":
        wanted += ["ftfy"]  # for the older diffusers pipelines, which the tests compare with
    python, pins = overlay(folder), folder / "pins.txt"
    pins.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()), encoding="utf-8")
    # ComfyUI's libraries show through from below, and pip need not report what they would like.
    options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--constraint", pins]
    if age == "newest":
        options += ["--upgrade", "--upgrade-strategy", "eager"]
    subprocess.run([python, "-m", "pip", "install", *options, *wanted], check=True)
    changed = sorted(path.stem for path in folder.glob("**/site-packages/*.dist-info"))
    print(f"The {age} libraries differ in:", ", ".join(changed) or "nothing")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("age", choices=["oldest", "newest"])
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--with-torch", action="store_true")
    install(**vars(parser.parse_args()))
