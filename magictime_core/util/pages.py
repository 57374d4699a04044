"""Self-contained pages, from the Jinja files in templates/. Everything put into them is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .files import atomic
from .ownership import BLANK_SEAL, require_ours, seal


def write_page(path: Path, template: str, **values: Any) -> None:
    loader = FileSystemLoader(Path(__file__).parents[1] / "templates")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    require_ours(path)
    with atomic(path) as scratch:
        with scratch.open("wb") as file:
            # File names need not be valid Unicode.
            environment.get_template(template).stream(values).dump(file, "utf-8", errors="replace")
            file.write(f"\n<!-- {BLANK_SEAL} -->\n".encode())
        seal(scratch)
