"""Writes down the deprecation warnings that our own calls cause, for conftest.py to fail the test with.

This folder is on the PYTHONPATH of the tests, so every Python process that they start imports this file first.
Raising the warnings instead would not do: an `except` in our code or in ComfyUI could swallow them.
"""

import inspect
import os
import re
import warnings
from pathlib import Path

LOG = "MAGICTIME_DEPRECATIONS"  # the variable that names the file to append to
HIDDEN = DeprecationWarning, PendingDeprecationWarning  # by Python, unless it is told otherwise
# The packages in a clone, in the wheel, and copied into ComfyUI.
CLONE = re.escape(Path(__file__).parents[3].as_posix())
OURS = re.compile(f"{CLONE}/(nodes|training)/|/magictime_(core|nodes|training)/|/custom_nodes/")


def blamed(filename, line):
    """The line that made the deprecated call. diffusers names its own function, and means that function's caller."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__") or "") != "diffusers.utils.deprecation_utils":
        frame = frame.f_back
    if frame and (caller := frame.f_back.f_back):
        return caller.f_code.co_filename, caller.f_lineno
    return filename, line


def watch():
    """Lasts until the process, or the enclosing `warnings.catch_warnings`, ends."""
    show = warnings.showwarning

    def record(message, category, filename, line, *rest):
        # torch calls many of its deprecations UserWarning.
        if issubclass(category, (*HIDDEN, FutureWarning)) or "deprecat" in f"{category.__name__} {message}".lower():
            file, number = blamed(filename, line)
            if OURS.search(Path(file).as_posix()):
                with Path(os.environ[LOG]).open("a", encoding="utf-8", errors="replace") as log:
                    log.write(f"{file}:{number}: {category.__name__}: {message}\n")
        if not issubclass(category, HIDDEN):
            show(message, category, filename, line, *rest)

    warnings.showwarning = record
    for category in HIDDEN:
        warnings.simplefilter("default", category)


if __name__ == "sitecustomize" and LOG in os.environ:
    watch()
