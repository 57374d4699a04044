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
    clip: Annotated[Path, typer.Argument(help="A video, a folder of photos, or a camera's card.")],
    out: Annotated[Path, typer.Option(help="An .mp4, .mov (ProRes), .webm or .gif, or a folder for PNG frames.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace our own unedited film at --out.")] = False,
    prompt: Annotated[str | None, typer.Option(help="What changes. Only --infill needs it.")] = None,
    **options: Any,
) -> None:
    """Make a clean, evenly paced film of any length from frames that you have."""
    from ..video.recordings import recording_in
    from ..video.write import check_output

    given = typed(options | {"prompt": prompt})
    recording = recording_in(clip)
    require_apart([out], [clip, recording.path, *recording.files()])
    check_output(out, overwrite, given.get("fps"), given.get("quality"))

    from ..pipeline.retime import retimed

    with bars() as progress:
        retimed(recording.path, given, progress).write(out, overwrite, progress)
    results.print(out)
