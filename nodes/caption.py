"""Captions one video by Multi-view Text Fusion, as a dataset build does for each shot."""

import logging
from typing import Any

import numpy as np
from comfy import model_management
from comfy.utils import ProgressBar
from comfy_api.v0_0_2 import io, ui

from magictime_core.dataset.captioners import (
    LOCAL_MODEL,
    MAX_TOKENS,
    Captioner,
    LocalCaptioner,
    ServerCaptioner,
    check_workflow_server,
)
from magictime_core.dataset.curate import split_hashtags
from magictime_core.dataset.fusion import (
    KEYFRAME_SIDE,
    KEYFRAMES,
    MAX_KEYFRAMES,
    PLAIN_PROMPTS_FILE,
    PROMPTS_FILE,
    Fusion,
    read_caption_prompts,
)
from magictime_core.video.analysis import analyse_thumbnails
from magictime_core.video.extract import Cascade
from magictime_core.video.read import size_within

from .footage import Footage, open_footage, with_progress

log = logging.getLogger("magictime_core.nodes")


class MagicCaptionVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicCaptionVideo",
            display_name="Magic Caption Video",
            category="MagicTime",
            description="Writes a caption that tells a video's change in order, and judges whether it is a time-lapse.",
            is_output_node=True,
            inputs=[
                io.MultiType.Input("video", [io.Video, io.Image], tooltip="One shot, or its frames as a batch."),
                io.String.Input("model", default=LOCAL_MODEL, tooltip="A transformers model, or the server's model."),
                io.String.Input(
                    "server",
                    default="",
                    tooltip="Empty runs the model here. Else an OpenAI-compatible address on this machine, or the one "
                    "in the environment variable OPENAI_BASE_URL.",
                ),
                io.String.Input("title", default="", tooltip="Helps the model name the subject."),
                io.String.Input("hashtags", default="", tooltip="More hints, such as #rose #garden."),
                io.Int.Input("keyframes", default=KEYFRAMES, min=2, max=MAX_KEYFRAMES, tooltip="Frames that it sees."),
                io.Int.Input("max_tokens", default=MAX_TOKENS, min=1, max=65536, tooltip="The longest answer."),
                io.Boolean.Input(
                    "plain",
                    default=False,
                    optional=True,
                    tooltip="Plain prompts, one question at a time, for a small model.",
                ),
            ],
            outputs=[
                io.String.Output("caption", tooltip="The change, from its first state to its last."),
                io.Boolean.Output("is_timelapse", tooltip="The model's verdict."),
                io.String.Output("report", tooltip="Each keyframe's description, the reasoning and the caption."),
            ],
        )

    @classmethod
    def execute(
        cls,
        video: Any,
        model: str,
        server: str,
        title: str,
        hashtags: str,
        keyframes: int,
        max_tokens: int,
        plain: bool = False,
    ) -> io.NodeOutput:
        with open_footage(video) as footage:
            frames = _read_keyframes(footage, keyframes)
        captioner = _captioner(server.strip(), model.strip(), max_tokens)
        prompts = read_caption_prompts(PLAIN_PROMPTS_FILE if plain else PROMPTS_FILE)
        fusion = Fusion(captioner, prompts, title, split_hashtags(hashtags))
        if (title.strip() or hashtags.strip()) and not prompts.uses_hints:
            log.warning("With plain on, title and hashtags have no effect: a small model would only repeat them.")
        bar, descriptions = ProgressBar(len(frames) + 1), list[str]()
        for answer in fusion.describe(frames):
            descriptions += answer
            bar.update(len(answer))
        verdict = fusion.fuse(descriptions)
        report = verdict.report(descriptions)
        return io.NodeOutput(verdict.caption, verdict.timelapse, report, ui=ui.PreviewText(report))


def _read_keyframes(footage: Footage, count: int) -> list[np.ndarray]:
    """At equal steps of the change, so the model sees no nights, and no hand in the way."""
    damaged: dict[int, str] = {}
    thumbnails = with_progress(footage.scanned(Cascade(), damaged), footage.info.frames)
    indices = analyse_thumbnails(thumbnails, footage.info.frames, damaged).choose(count)
    return list(footage.stream(indices, size_within(footage.info, KEYFRAME_SIDE)))


def _captioner(server: str, model: str, max_tokens: int) -> Captioner:
    check_cancelled = model_management.throw_exception_if_processing_interrupted
    if server:
        check_workflow_server(server)
        return ServerCaptioner(server, model, max_tokens, check_cancelled=check_cancelled)
    model_management.unload_all_models()  # ComfyUI cannot make room for a model that it does not manage
    return LocalCaptioner(model or LOCAL_MODEL, max_tokens, str(model_management.get_torch_device()), check_cancelled)
