import pytest
import torch

from magictime_core.video.score.measure import measure
from magictime_core.video.write import write_video
from tests.evaluation.clips import CONTROLS, growing, shuffled
from tests.harness.comfyui import Graph

CLIPS = [CONTROLS["pan"](growing()), growing(), shuffled(growing())]
IMAGES = [torch.from_numpy(clip) / 255 for clip in CLIPS]


@pytest.mark.parametrize(
    ("clips", "length"),
    [
        ({f"clip{index}": [image] for index, image in enumerate(IMAGES)}, 0),
        ({"clip0": IMAGES}, 0),
        ({"clip0": [torch.cat(IMAGES)]}, 16),
    ],
    ids=["inputs", "list", "batch"],
)
def test_it_picks_the_clip_that_transforms(host, clips, length):
    outputs = host.call("MagicScoreClips", clips=clips, frames_per_clip=[length])
    chosen, amplitude, coherence, index, report, score = outputs
    assert index == 1 and torch.equal(chosen, IMAGES[1])
    assert (amplitude, coherence, score) == measure(CLIPS[1])
    assert [line.endswith("(best)") for line in report.splitlines()] == [False, True, False]
    assert all(f"clip {index}: score {measure(clip).score:.3f}" in report for index, clip in enumerate(CLIPS))


def test_the_report_names_the_winning_seed(host):
    sampled = IMAGES[1].clone()
    sampled.magictime_seed = 42
    report = host.call("MagicScoreClips", clips={"clip0": [IMAGES[0], sampled]}, frames_per_clip=[16])[4]
    assert report.splitlines()[1].startswith("clip 1 (seed 42): score") and report.endswith("(best)")


@pytest.mark.parametrize("version", ["comfyui", "oldest_comfyui"])
@pytest.mark.comfyui
@pytest.mark.slow
def test_in_a_running_comfyui(request, version):
    server, graph, images = request.getfixturevalue(version), Graph(), []
    for index, clip in enumerate(CLIPS):
        write_video(server.input / f"score-{index}.mp4", clip, 8)
        images.append(graph.add("GetVideoComponents", video=graph.add("LoadVideo", file=f"score-{index}.mp4")))
    batch = graph.add("ImageBatch", image1=images[2], image2=images[1])
    listed = graph.add("RebatchImages", images=batch, batch_size=16)
    separate = graph.add("MagicScoreClips", frames_per_clip=0, **{"clips.clip0": images[0], "clips.clip1": listed})
    split = graph.add("MagicScoreClips", frames_per_clip=16, **{"clips.clip0": batch})
    graph.add("PreviewImage", images=split)

    run = server.run(graph)
    for (node, _), winner in (separate, 2), (split, 1):
        lines = run.outputs[node]["text"][0].splitlines()
        assert len(lines) == winner + 1 and lines[winner].endswith("(best)")
    assert len(run.files) == 16

    graph[split[0]]["inputs"]["frames_per_clip"] = 5
    assert "32 frames do not split into clips of 5" in server.attempt(graph).error
