"""`magictime retime`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..pipeline.options import RETIMING
from ..util.ownership import require_apart
from .generate import typed, with_options
from .output import bars, results

OWN_HELP = {
    "seconds": "Its length. Default: 10.",
    "fps": "Frames a second. Default: 24.",
    "size": "WIDTHxHEIGHT, such as 1080x1920. Default: the recording's, up to 4K.",
    "clean": "Level the light, and undo bumps and shake. Default: yes.",
}


@with_options(RETIMING["infill"], "Frames made by a model")
@with_options(RETIMING["film"], "The film", OWN_HELP)
def retime(
    clip: Annotated[Path, typer.Argument(help="A recording, a folder of photos, or a generated clip.")],
    out: Annotated[Path, typer.Option(help="An .mp4, .mov (ProRes), .webm or .gif, or a folder for PNG frames.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace our own unedited film at --out.")] = False,
    prompt: Annotated[
        str | None, typer.Option(help="What changes, for --infill.", rich_help_panel="Frames made by a model")
    ] = None,
    **options: Any,
) -> None:
    """Make a clean, evenly paced film of any length from frames that you have."""
    from ..video.clips import Clip
    from ..video.write import check_output

    given = typed(options | {"prompt": prompt})
    require_apart([out], [clip, *Clip(clip).files()])
    check_output(out, overwrite, given.get("fps"), given.get("quality"))

    from ..pipeline.retime import retimed

    with bars() as progress:
        retimed(clip, given, progress).write(out, overwrite, progress)
    results.print(out)
