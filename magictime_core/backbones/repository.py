"""A model in diffusers' layout, in a folder or on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..errors import MagicTimeError
from ..util.files import read_json
from ..weights.fingerprint import fingerprint

MAX_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class Repository:
    name: str

    def has_on_disk(self, entry: str) -> bool:
        return Path(self.name, entry).exists()

    def path(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(self.name, file) if Path(self.name).is_dir() else Path(hf_hub_download(self.name, file))

    def fingerprints(self, file: str) -> dict[str, str]:
        """A folder's contents, or the hub's commit, after which the cache names the folder that holds `file`."""
        if Path(self.name).is_dir():
            return {"model": fingerprint(Path(self.name))}
        with self.reading(file):
            return {"model": self.path(file).parents[file.count("/")].name[:16]}

    def config(self, file: str, *required: str) -> dict[str, Any]:
        with self.reading(file):
            config = read_json(path := self.path(file), MAX_CONFIG_BYTES)
        if not isinstance(config, dict):
            raise MagicTimeError(f"{path} is not a model's configuration.")
        if missing := [key for key in required if key not in config]:
            raise MagicTimeError(f"{path} lacks the setting {missing[0]}.")
        return config

    def preprocessor(self, kind: Any, folder: str) -> Any:
        with self.reading(folder):
            return kind.from_pretrained(self.name, subfolder=folder)

    def network(self, kind: Any, folder: str, **options: Any) -> Any:
        """One of diffusers' or transformers' models. Those leave a missing weight random, so it is refused here."""
        with self.reading(folder):
            network, report = kind.from_pretrained(self.name, subfolder=folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise MagicTimeError(f"{self.name}/{folder} is incomplete: it lacks {missing[0]}.")
        return network

    @contextmanager
    def reading(self, entry: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            place = self.name if Path(self.name).exists() else f"the hub's {self.name} (no folder has that name)"
            cause = str(error).strip().partition("\n")[0]
            raise MagicTimeError(f"Cannot read {entry or 'the model'} from {place}: {cause}") from error
