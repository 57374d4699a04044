"""Every file in example_workflows/, on ComfyUI's real frontend in Chromium."""

import json
import re
import shutil
from functools import cache
from itertools import combinations
from uuid import uuid4

import av
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from magictime_core.video.score.measure import measure
from magictime_core.video.write import write_video
from magictime_core.weights.models import card_of, locate
from magictime_core.weights.release import STYLES
from tests.dataset.footage import Server as CaptionServer
from tests.harness.comfyui import PACK, ROOT, until
from tests.harness.transformer_workflows import SmallTransformer
from tests.harness.workflows import PROMPT, error
from training.mini.footage import example

FOLDER, STORED = ROOT / "example_workflows", ROOT / "tests/fixtures/formats"
WORKFLOWS = {path.stem: json.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.json"))}
MINI = card_of("mini").defaults
TITLE_HEIGHT = 30  # a node's title is drawn above its position
STOCK_FILE_LOADERS = {
    "CheckpointLoaderSimple",
    "LoraLoader",
    "LoraLoaderModelOnly",
    "UNETLoader",
    "CLIPLoader",
    "VAELoader",
    "CLIPVisionLoader",
}
UNPUBLISHED = {"cogvideox_5b.safetensors"}
FOLDERS = {
    "LoadImage": "input",
    "LoadVideo": "input",
    "MagicAdapterLoader": "models/magictime",
    "UNETLoader": "models/diffusion_models",
}

DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name + ".json", {type: "application/json"}));
    document.querySelector("#graph-canvas").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
SET_AND_RUN = """async (values) => {
    for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? []))
        if (widget.name in values) widget.value = values[widget.name];
    const done = new Promise((resolve) => app.api.addEventListener("execution_success", resolve, {once: true}));
    await app.queuePrompt(0);
    await done;
}"""
LOADED = "id => app.graph.id === id && !app.configuringGraph"


def nodes_of(name, *types):
    return [node for node in WORKFLOWS[name]["nodes"] if node["type"] in types]


def box(node):
    (x, y), (width, height) = node["pos"], node["size"]
    return x, y - TITLE_HEIGHT, x + width, y + height


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def files_of(workflow):
    """What a workflow expects to find, relative to ComfyUI's folder."""
    for node in workflow["nodes"]:
        values = [value for value in node.get("widgets_values", []) if isinstance(value, str)]
        yield from (f"models/{file['directory']}/{file['name']}" for file in node["properties"].get("models", []))
        if node["type"] == "MagicModelLoader" and values != ["mini"]:
            yield f"models/checkpoints/{STYLES[values[0]].name}"
        elif node["type"] in FOLDERS:
            yield from (f"{FOLDERS[node['type']]}/{value}" for value in values if "." in value)


@pytest.fixture(scope="module")
def placeholders(comfyui):
    """Empty files satisfy validation, and then stop a workflow at its first node, before it downloads anything."""
    paths = {comfyui.base / file for workflow in WORKFLOWS.values() for file in files_of(workflow)}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    yield
    for path in paths:
        path.unlink()


@pytest.fixture(scope="module")
def stand_ins(comfyui):
    """For each type of node, the inputs that make it run in seconds with `mini`."""
    flower = example("flower", "red")
    write_video(comfyui.input / "flower.mp4", flower.repeat(3, axis=0), 24, {})
    for name, frame in zip(("first", "middle", "last"), flower[[0, 7, 15]]):
        Image.fromarray(frame).resize((301, 403)).save(comfyui.input / f"photo-{name}.png")
    (comfyui.models / "loras").mkdir(exist_ok=True)
    shutil.copy(locate("mini").adapters["spatial"], comfyui.models / "loras/for-mini.safetensors")
    size, sampling = {"width": MINI.width, "height": MINI.height}, {"steps": 4, "cfg": MINI.cfg}
    with CaptionServer() as captions:
        yield {
            "MagicModelLoader": {"name": "mini"},
            "MagicTimeSampler": {"steps": 4},
            "MagicVideoLength": {"seconds": 1},
            "KSampler": sampling | {"scheduler": "simple"},  # mini starts from pure noise, which ddim_uniform skips
            "EmptyLatentImage": size,
            "LoraLoader": {"lora_name": "for-mini.safetensors", "strength_model": 0.1},
            "LoadVideo": {"file": "flower.mp4"},
            "MagicCaptionVideo": {"server": captions.url, "title": "a flower"},
        }


def open_frontend(page, comfyui):
    comfyui.request("/api/settings", {"Comfy.TutorialCompleted": True})
    page.goto(comfyui.url)
    page.wait_for_function("() => Boolean(window.app?.extensionManager?.workflow.activeWorkflow)", polling=200)
    page.locator(".p-blockui-mask").wait_for(state="detached")  # blocking the page again meanwhile strands this mask


@pytest.fixture(scope="module")
def canvas(comfyui, browser, placeholders):
    """One page for all the workflows, since the frontend takes long to start."""
    with browser.new_context(viewport={"width": 1600, "height": 1000}) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        open_frontend(page, comfyui)
        yield page


@pytest.fixture(scope="module")
def dropped(canvas):
    """Drops a workflow on the canvas. Gives what the frontend then holds, and what it would send to the server."""

    @cache
    def drop(name):
        workflow = WORKFLOWS.get(name) or json.loads((STORED / f"{name}.json").read_bytes())
        canvas.evaluate(DROP, [name, json.dumps(workflow)])
        canvas.wait_for_function(LOADED, arg=workflow["id"], polling=100)
        return canvas.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")

    return drop


def with_mini(node, stand_ins):
    if node["class_type"] == "CheckpointLoaderSimple":
        node = {"class_type": "MagicModelLoader", "inputs": {}}
    if node["class_type"] == "LoadImage":
        return node | {"inputs": {"image": f"photo-{node['inputs']['image']}"}}
    inputs, widgets = node["inputs"], stand_ins.get(node["class_type"], {})
    return node | {"inputs": inputs | {k: v for k, v in widgets.items() if not isinstance(inputs.get(k), list)}}


def assert_time_lapse(path):
    with av.open(path) as container:
        assert container.streams.video[0].average_rate >= 8
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert len(frames) >= 16 and frames.std(axis=(1, 2)).min() > 5
    assert measure(frames).amplitude > 0.03


def test_every_node_has_an_example_and_every_example_its_own_id(comfyui):
    ours = {name for name, node in comfyui.request("/object_info").items() if node["category"] == "MagicTime"}
    assert ours and ours <= {node["type"] for workflow in WORKFLOWS.values() for node in workflow["nodes"]}
    assert len({workflow["id"] for workflow in WORKFLOWS.values()}) == len(WORKFLOWS)


def test_a_stored_workflow_with_every_node_keeps_its_meaning(comfyui, dropped):
    """A workflow holds its values and outputs by position, so their order may never change."""
    saved, meant = (json.loads((STORED / f"workflow-1{form}.json").read_bytes()) for form in ("", "-api"))
    sent, schemas = dropped("workflow-1")["output"], comfyui.request("/object_info")
    assert len(meant) == len(saved["nodes"]) == 8
    for node in saved["nodes"]:
        key, schema = str(node["id"]), schemas[node["type"]]
        assert meant[key]["inputs"].items() <= sent[key]["inputs"].items()
        known = schema["input"]["required"].keys() | schema["input"].get("optional", {}).keys()
        stored = {
            name.partition(".")[0] for name in [*meant[key]["inputs"], *(each["name"] for each in node["inputs"])]
        }
        assert schema["input"]["required"].keys() <= stored <= known
        assert [output["type"] for output in node["outputs"]] == schema["output"][: len(node["outputs"])]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_leaves_the_settings_to_the_model(name):
    for sampler in nodes_of(name, "MagicTimeSampler"):
        width, height, frames, _, _, steps, cfg, *_ = sampler["widgets_values"]
        assert width == height == frames == 0
        assert (steps, cfg) == ((4, 1) if "four-steps" in name else (0, 0))  # Load LoRA does not say what it loaded
    assert all(node["widgets_values"][1] == "auto" for node in nodes_of(name, "MagicTextEncode"))


@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_is_tidy_and_says_what_to_do(name):
    with Image.open(FOLDER / f"{name}.jpg") as thumbnail:
        assert thumbnail.format == "JPEG"
    nodes, notes = WORKFLOWS[name]["nodes"], nodes_of(name, "MarkdownNote")
    assert "run" in notes[0]["widgets_values"][0].lower()
    extra = WORKFLOWS[name]["extra"]
    corners = (np.reshape(box(notes[0]), (2, 2)) + extra["ds"]["offset"]) * extra["ds"]["scale"]
    assert extra["magictime_template"] and extra["ds"]["scale"] >= 0.9  # it opens on its note, at a legible size
    assert (corners > 60).all() and (corners < (1280, 600)).all()
    groups = [
        (x, y, x + width, y + height) for x, y, width, height in (g["bounding"] for g in WORKFLOWS[name]["groups"])
    ]
    assert all(sum(overlap(box(node), group) for group in groups) == (node not in notes) for node in nodes)
    for loader in nodes_of(name, *STOCK_FILE_LOADERS):
        file, offers = loader["widgets_values"][0], loader["properties"].get("models", [])
        assert file in UNPUBLISHED or [offer["url"].rpartition("/")[2] for offer in offers] == [file]


def test_a_newcomer_opens_minis_template_and_presses_run(comfyui, page):
    open_frontend(page, comfyui)
    page.get_by_role("button", name="Templates").click()
    page.get_by_role("dialog").get_by_text(PACK, exact=True).click()
    cards = page.locator("[data-testid^='template-workflow-']")
    expect(cards.first).to_have_attribute("data-testid", "template-workflow-mini", timeout=60_000)
    for name in WORKFLOWS:
        card = page.get_by_test_id(f"template-workflow-{name}")
        card.scroll_into_view_if_needed()
        until(lambda card=card: card.locator("img").first.evaluate("image => image.naturalWidth"), "a thumbnail", 60)
    page.get_by_test_id("template-workflow-mini").click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.wait_for_function(LOADED, arg=WORKFLOWS["mini"]["id"], polling=100)
    assert page.evaluate("app.canvas.ds.scale") == WORKFLOWS["mini"]["extra"]["ds"]["scale"]
    with page.expect_response("**/prompt") as queued:
        page.get_by_test_id("queue-button").click()
    run = comfyui.wait(queued.value.json()["prompt_id"])
    assert run.error is None
    page.locator("video[src*='MagicTime']").first.wait_for()
    assert_time_lapse(run.files[0])


@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_loads_and_validates(comfyui, dropped, name):
    loaded = dropped(name)
    known, shown = comfyui.request("/object_info"), {node["id"]: node for node in loaded["workflow"]["nodes"]}
    for node in WORKFLOWS[name]["nodes"]:
        assert node["type"] in known or node["type"] == "MarkdownNote"
        saved = node.get("widgets_values", [])
        assert shown[node["id"]].get("widgets_values", [])[: len(saved)] == saved
    assert not [(a["type"], b["type"]) for a, b in combinations(shown.values(), 2) if overlap(box(a), box(b))]
    assert len(loaded["workflow"]["links"]) == len(WORKFLOWS[name]["links"])
    accepted = comfyui.request("/prompt", {"prompt": loaded["output"]})
    assert not accepted["node_errors"]
    comfyui.wait(accepted["prompt_id"])


@pytest.mark.parametrize("name", [name for name in WORKFLOWS if not nodes_of(name, "UNETLoader")])
def test_it_runs_with_mini(comfyui, dropped, stand_ins, name):
    run = comfyui.run({key: with_mini(node, stand_ins) for key, node in dropped(name)["output"].items()})
    assert "not loaded" not in run.log.lower()
    videos = [file for file in run.files if file.suffix == ".mp4" and comfyui.output in file.parents]
    assert len(videos) == len(nodes_of(name, "SaveVideo"))
    for video in videos:
        assert_time_lapse(video)
    for preview in nodes_of(name, "PreviewAny"):
        assert run.outputs[str(preview["id"])]["text"][0]
    assert videos or "All about a flower." in str(run.outputs)
    assert "magictime_warnings" not in str(run.outputs)


def test_warnings_show_on_the_node_until_it_runs_without_them(canvas):
    def run(**values):
        canvas.evaluate(SET_AND_RUN, values)
        return canvas.locator(".magictime-warnings")

    def load():
        workflow = WORKFLOWS["mini"] | {"id": str(uuid4())}
        canvas.evaluate(DROP, [workflow["id"], json.dumps(workflow)])
        canvas.wait_for_function(LOADED, arg=workflow["id"], polling=100)

    quick = {"steps": 1, "cfg": 1, "seed": 5, "control_after_generate": "fixed"}
    for _ in "run", "cached":
        load()
        expect(run(**quick, prompt="a dog runs")).to_contain_text("mini knows nothing")
    saved = canvas.evaluate("async () => JSON.stringify(await app.graphToPrompt())")
    (encoder,) = (node for node in json.loads(saved)["workflow"]["nodes"] if node["type"] == "MagicTextEncode")
    assert encoder["size"] == nodes_of("mini", "MagicTextEncode")[0]["size"]
    assert "magictime_warnings" not in saved and "mini knows" not in saved
    expect(run(prompt=PROMPT)).to_have_count(0)


def test_best_of_shows_every_score_on_the_node(canvas):
    workflow = WORKFLOWS["mini"] | {"id": str(uuid4())}
    canvas.evaluate(DROP, [workflow["id"], json.dumps(workflow)])
    canvas.wait_for_function(LOADED, arg=workflow["id"], polling=100)
    canvas.evaluate(SET_AND_RUN, {"steps": 1, "cfg": 1, "seed": 5, "control_after_generate": "fixed", "best_of": 2})
    scores = re.compile(r"^Scores: seed 5: [\d.]+, seed 6: [\d.]+\. Seed [56] is kept\.$")
    expect(canvas.locator(".magictime-warnings")).to_have_text(scores)


def test_a_new_infill_node_keeps_its_seed_so_that_a_cancelled_film_goes_on(canvas):
    control = 'type => LiteGraph.createNode(type).widgets.find((w) => w.name === "seed").linkedWidgets[0].value'
    assert [canvas.evaluate(control, node) for node in ("MagicInfill", "MagicTimeSampler")] == ["fixed", "randomize"]


def test_a_rate_keeps_its_decimals(canvas):
    typed = """() => {
        const fps = LiteGraph.createNode("MagicVideoLength").widgets.find((widget) => widget.name === "fps");
        return [29.97, 23.976].map((rate) => (fps.callback(rate), fps.value));
    }"""
    assert canvas.evaluate(typed) == [29.97, 23.976]


@pytest.mark.parametrize(
    ("name", "variant", "shift"),
    [
        ("cogvideox", "cogvideox-5b", None),
        ("workflow-1-cogvideox", "cogvideox-2b", None),  # with the stock KSampler
        ("wan-text-to-video", "wan2.1-1.3b", 8),
        ("workflow-1-wan-first-and-last-frame", "wan2.1-flf2v-14b", 16),
    ],
)
def test_a_transformer_gets_what_its_authors_pipeline_gives_it(host, dropped, tmp_path, name, variant, shift):
    graph = dropped(name)["output"]
    run = SmallTransformer(host, variant, tmp_path)
    saved, found = run.workflow(graph)
    with av.open(saved) as container:
        assert container.streams.video[0].average_rate == run.defaults.fps
        assert [frame.width for frame in container.decode(video=0)] == [run.SIDE] * run.FRAMES
    wanted = run.reference(graph, found[0].latents, shift)
    assert len(found) == len(wanted) == run.STEPS
    for ours, theirs in zip(found, wanted):
        assert ours.timestep == pytest.approx(theirs.timestep, abs=1.5)
        assert abs(ours.latents.std() / theirs.latents.std() - 1) < 0.05
        assert torch.equal(ours.mask, theirs.mask)
        assert error(ours.latents, theirs.latents) < 1e-3
    assert abs(found[0].latents.std() - 1) < 0.1


def test_wan_in_four_steps_takes_its_loras_timesteps(host, dropped, tmp_path):
    run = SmallTransformer(host, "wan2.2-i2v-a14b", tmp_path)
    saved, steps = run.workflow(dropped("wan-four-steps")["output"])
    assert [step.timestep for step in steps] == pytest.approx([999, 937, 833, 625])
    assert all(step.mask[:, 0].all() and not step.mask[:, 1:].any() for step in steps)
    with av.open(saved) as container:
        assert len(list(container.decode(video=0))) == run.FRAMES


def test_wan_fills_in_the_keyframes_of_a_clip(host, dropped, tmp_path):
    run, graph = SmallTransformer(host, "wan2.2-i2v-a14b", tmp_path), dropped("keyframes-filled-in-by-wan")["output"]
    stand_ins = {"MagicModelLoader": {"name": "mini"}, "MagicVideoLength": {"seconds": 1}}
    saved, steps = run.workflow({key: with_mini(node, stand_ins) for key, node in graph.items()})
    assert [step.timestep for step in steps] == pytest.approx([999, 937, 833, 625] * (run.FRAMES - 1))
    assert all(step.mask[:, 0].all() and step.mask[-1, -1].all() and not step.mask[:, 1].any() for step in steps)
    with av.open(saved) as container:
        assert [frame.width for frame in container.decode(video=0)] == [run.SIDE] * 24
