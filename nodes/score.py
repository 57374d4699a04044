"""Scores clips, and passes on the one that transforms best."""

import torch
from comfy_api.v0_0_2 import io, ui

from magictime_core.errors import MagicTimeError
from magictime_core.video.score.measure import Change, best, chosen_frames, measure

from .footage import as_frames, seed_of


class MagicScoreClips(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        clip = io.Image.Input("clip", tooltip="A clip's frames, a list of clips, or several clips in one batch.")
        return io.Schema(
            node_id="MagicScoreClips",
            display_name="Magic Score Clips",
            category="MagicTime",
            description="Scores how clearly each clip's subject transforms, and picks the best clip.",
            is_input_list=True,
            is_output_node=True,
            inputs=[
                io.Autogrow.Input(
                    "clips",
                    io.Autogrow.TemplatePrefix(clip, prefix="clip", min=1, max=32),
                    tooltip="The clips to compare. Another input appears as each one is connected.",
                ),
                io.Int.Input(
                    "frames_per_clip",
                    default=0,
                    min=0,
                    max=100_000,
                    tooltip="Splits a batch that holds several clips into clips of this length. 0 keeps each whole.",
                ),
            ],
            outputs=[
                io.Image.Output("best", tooltip="The clip with the highest score, unchanged."),
                io.Float.Output("amplitude", tooltip="The share of its picture that really changed, from 0 to 1."),
                io.Float.Output("coherence", tooltip="How steady that change is, from 0 to 1."),
                io.Int.Output("index", tooltip="Which clip it is, counting from 0."),
                io.String.Output("report", tooltip="Every clip's score, and which one won."),
                io.Float.Output("score", tooltip="How clearly the best clip's subject transforms, from 0 to 1."),
            ],
        )

    @classmethod
    def execute(cls, clips: dict[str, list[torch.Tensor]], frames_per_clip: list[int]) -> io.NodeOutput:
        batches = [batch for connected in clips.values() for batch in connected]
        parts = [(clip, seed_of(batch)) for batch in batches for clip in _split(batch, frames_per_clip[0])]
        changes = [measure(as_frames(clip[chosen_frames(len(clip))])) for clip, _ in parts]
        winner = best(changes)
        lines = [_describe(index, seed, changes[index]) for index, (_, seed) in enumerate(parts)]
        lines[winner] += " (best)"
        report, (amplitude, coherence, score) = "\n".join(lines), changes[winner]
        return io.NodeOutput(parts[winner][0], amplitude, coherence, winner, report, score, ui=ui.PreviewText(report))


def _describe(index: int, seed: int | None, change: Change) -> str:
    name = f"clip {index}" if seed is None else f"clip {index} (seed {seed})"
    return f"{name}: score {change.score:.3f}, amplitude {change.amplitude:.3f}, coherence {change.coherence:.3f}"


def _split(batch: torch.Tensor, length: int) -> tuple[torch.Tensor, ...]:
    if length and len(batch) % length:
        raise MagicTimeError(f"{len(batch)} frames do not split into clips of {length}. Correct frames_per_clip.")
    return batch.split(length or len(batch))
