"""What the user gives as adapters or LoRAs: `FOLDER_OR_FILE[@STRENGTH]`."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import expanded
from .container import open_weights
from .kinds import ADAPTER_KINDS, AdapterKind
from .recognise import find_adapters, identify, weights_in


@dataclass(frozen=True)
class Source:
    path: Path
    strength: float = 1.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.strength):
            raise MagicTimeError(f"The strength of {self.path} must be a finite number, not {self.strength}.")


def parse_source(given: str | Path | tuple[str | Path, float] | Source) -> Source:
    """A name that exists is taken whole, whatever it holds. Otherwise a last `@` starts the strength."""
    if isinstance(given, Source):
        return given
    if isinstance(given, tuple):
        return Source(expanded(given[0]), float(given[1]))
    whole = expanded(given)
    name, _, strength = str(whole).rpartition("@")
    if name and not os.path.exists(whole):  # noqa: PTH110 (Path's raises for a name that is too long)
        try:
            return Source(Path(name), float(strength))
        except ValueError:
            if os.path.exists(name):  # noqa: PTH110
                raise MagicTimeError(f"{whole} must end in a strength, as in {name}@0.5.") from None
    return Source(whole)


def adapters_in(path: Path) -> dict[AdapterKind, Path]:
    """The adapters of a folder, or the one that `path` itself is. There is at least one."""
    if weights_in(path).is_dir():
        if found := find_adapters(path):
            return found
        raise MagicTimeError(f"{path} holds no adapter. Choose a folder that the trainer wrote, or an adapter's file.")
    file = open_weights(weights_in(path))
    identity = identify(file)
    if identity.kind not in ADAPTER_KINDS:
        raise MagicTimeError(f"{path} is {identity.description}, not one of MagicTime's adapters. {identity.advice}")
    return {identity.kind: file.path}
