"""The conformance cases through the command line's own loading and sampling."""

import torch

from magictime_core import schedule
from magictime_core.backbones.base import Request
from magictime_core.backbones.loading import load_backbone
from magictime_core.model.text import tokenize
from tests.conformance import kit


class Route:
    def __init__(self):
        files = kit.weights()
        self.backbone = load_backbone("sd15", None, files["checkpoint"], "cpu", motion_module=files["motion_module"])
        self.applied = {}

    def adapted(self, case):
        """Adapters come off again by a strength of -1, which in float32 costs far less than the tolerance."""
        wanted = kit.adapters(case)
        for adapters, others, strength in (self.applied, wanted, -1), (wanted, self.applied, 1):
            for kind, path in adapters.items() - others.items():
                self.backbone.apply(self.backbone.read_adapter(path, kind), strength)
        self.applied = wanted
        return self.backbone

    def text(self, case):
        prompt = case["settings"]["prompt"]
        assert tokenize(prompt, official=True).flatten().tolist() == kit.given(case, "token_ids").flatten().tolist()
        return {"embedding": self.adapted(case).encode_text([prompt], official=True)}

    def unet(self, case):
        timestep = torch.tensor([case["settings"]["timestep"]])
        prediction = self.adapted(case).predict(kit.given(case, "latents"), timestep, kit.given(case, "context"))
        return {"noise_prediction": prediction}

    def sample(self, case):
        given, steps = case["settings"], []
        sizes = given["steps"], given["guidance_scale"], given["frames"], given["width"], given["height"]
        request = Request(given["prompt"], given["negative_prompt"], 0, *sizes, official=True)
        noise = kit.as_frames(kit.given(case, "noise"))
        latents = self.adapted(case).sample(request, noise, lambda _, x, __: steps.append(kit.as_clips(x)))
        unit = [x / (1 + sigma**2).sqrt() for x, sigma in zip(steps, schedule.sigmas(request.steps)[1:])]
        return {"latents": kit.as_clips(latents), "after_each_step": torch.stack(unit)}

    def schedule(self, case):
        timesteps = schedule.timesteps(case["settings"]["steps"])
        return {"timesteps": timesteps, "alphas_cumprod": schedule.alphas_cumprod()[timesteps]}

    def vae(self, case):
        pictures = self.backbone.decode(kit.as_frames(kit.given(case, "latents")))
        return {"pixels": kit.as_clips((pictures / 2 + 0.5).clamp(0, 1).permute(0, 3, 1, 2))}
