"""`magictime export`: CogVideoX as the one file that ComfyUI loads."""

from pathlib import Path
from typing import Annotated

import typer

from .output import print_json, results


def export(
    model: Annotated[str, typer.Argument(help="cogvideox-2b, cogvideox-5b, a hub repository or a folder.")],
    out: Annotated[Path, typer.Option(help="A .safetensors file, for ComfyUI's models/diffusion_models.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace our own unedited file at --out.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Write CogVideoX's transformer under ComfyUI's layer names."""
    from ..backbones.export import export_transformer

    export_transformer(model, out, overwrite)
    if as_json:
        print_json({"path": str(out)})
    else:
        results.print(out)
