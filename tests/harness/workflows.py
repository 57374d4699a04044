"""The usual workflow with `mini`: as a graph for a server, and node by node in this process."""

from .comfyui import Graph

PROMPT = "a red flower blooms"
FILES = dict.fromkeys(["motion_module", "spatial_adapter", "temporal_adapter", "text_adapter"], "mini")
NO_FILES = dict.fromkeys(FILES, "none")
STRENGTHS = dict.fromkeys(["spatial_strength", "temporal_strength", "text_strength"], 1.0)
SMALL = {"width": 64, "height": 64, "frames": 4, "seed": 1, "steps": 2, "cfg": 2.0}


def mini_graph(prompt=PROMPT, loader=None, **settings):
    """The graph, and the links to its frames and latents. It has no output node yet."""
    graph = Graph()
    model, clip, vae = graph.add("MagicModelLoader", 3, name="mini")
    model, clip = graph.add("MagicAdapterLoader", 2, model=model, clip=clip, **FILES | STRENGTHS | (loader or {}))
    texts = {"prompt": prompt, "negative_prompt": "", "tags": "auto", "official": False}
    positive, negative = graph.add("MagicTextEncode", 2, clip=clip, **texts)
    inputs = {"model": model, "positive": positive, "negative": negative, "vae": vae}
    return graph, *graph.add("MagicTimeSampler", 2, **inputs, **SMALL | settings)


class Mini:
    """`base` and `base_clip` are as loaded; `model` and `clip` have been through MagicAdapter Loader."""

    def __init__(self, host):
        self.host = host
        self.base, self.base_clip, self.vae = host.call("MagicModelLoader", name="mini")
        self.model, self.clip = self.adapted()
        self.positive, self.negative = self.encode()

    def adapted(self, model=None, clip=None, **inputs):
        model, clip = model or self.base, clip or self.base_clip
        return self.host.call("MagicAdapterLoader", model=model, clip=clip, **FILES | inputs)

    def encode(self, prompt=PROMPT, clip=None, negative_prompt="", **inputs):
        inputs |= {"clip": clip or self.clip, "prompt": prompt, "negative_prompt": negative_prompt}
        return self.host.call("MagicTextEncode", **inputs)

    def inputs(self, model):
        return {"model": model or self.model, "positive": self.positive, "negative": self.negative}

    def run(self, model=None, **inputs):
        """Frames and latents from MagicTime Sampler."""
        frames, latent, _ = self.host.call(
            "MagicTimeSampler", **self.inputs(model) | {"vae": self.vae} | SMALL | inputs
        )
        return frames, latent["samples"]

    def latents(self, model=None, **inputs):
        return self.run(model, **inputs)[1]

    def stock_latents(self, model=None, frames=4, **inputs):
        """Latents from ComfyUI's own KSampler."""
        (empty,) = self.host.call("EmptyLatentImage", width=64, height=64, batch_size=frames)
        settings = {"seed": 1, "steps": 2, "cfg": 2.0, "sampler_name": "euler", "scheduler": "normal"}
        return self.host.call("KSampler", **self.inputs(model) | settings | inputs, latent_image=empty)[0]["samples"]


def on_host_route(model):
    """A clone with a patch that changes nothing, but that only ComfyUI's forward pass can run."""
    model = model.clone()
    model.set_model_attn2_patch(lambda q, k, v, options: (q, k, v))
    return model


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()
