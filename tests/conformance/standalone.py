"""The conformance cases through the command line's own loading and sampling."""

import torch

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.backbones.sd15.text import tokenize
from magictime_core.pipeline.clips import sample
from magictime_core.pipeline.options import Request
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
        assert (
            tokenize([(prompt, 1.0)], cut=True)[0].flatten().tolist() == kit.given(case, "token_ids").flatten().tolist()
        )
        return {"embedding": self.adapted(case).encode_prompt(prompt, official=True)}

    def unet(self, case):
        timestep = torch.tensor([case["settings"]["timestep"]])
        prediction = self.adapted(case).predict(
            kit.given(case, "latents"), timestep, Conditioning(kit.given(case, "context"))
        )
        return {"noise_prediction": prediction}

    def sample(self, case):
        given, steps = case["settings"], []
        settings = {"steps": given["steps"], "cfg": given["guidance_scale"], "frames": given["frames"]}
        size = given["width"], given["height"]
        request = Request(given["prompt"], given["negative_prompt"], official=True, size=size, **settings)
        latents = sample(self.adapted(case), request, None, lambda x, _: steps.append(x), kit.given(case, "noise")[0])
        unit = [
            x / (1 + sigma**2) ** 0.5 for x, sigma in zip(steps, self.backbone.spec.schedule.sigmas(len(steps))[1:])
        ]
        return {"latents": latents[None], "after_each_step": torch.stack(unit)[:, None]}

    def schedule(self, case):
        schedule = self.backbone.spec.schedule
        timesteps = torch.tensor(schedule.timesteps(case["settings"]["steps"]))
        alphas = torch.tensor(schedule.alphas_cumprod, dtype=torch.float64)
        return {"timesteps": timesteps, "alphas_cumprod": alphas[timesteps]}

    def vae(self, case):
        pictures = self.backbone.decode(kit.given(case, "latents")[0])
        return {"pixels": kit.as_clips((pictures / 2 + 0.5).clamp(0, 1))}
