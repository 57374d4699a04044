"""The conformance cases in ComfyUI: the stock checkpoint loader, then our nodes."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch

from magictime_core.pipeline.clips import sample
from magictime_core.pipeline.options import Request
from magictime_core.weights.recognise import weights_in
from tests.conformance import kit
from tests.harness.workflows import NO_FILES, on_host_route


class Route:
    tuned = True  # our forward pass and decode on ComfyUI's layers, or ComfyUI's own

    def __init__(self, host):
        import folder_paths

        files = kit.weights()
        self.host, self.root = host, Path(os.path.commonpath(files.values()))
        self.folders = {name: folder_paths.folder_names_and_paths[name][0] for name in ("checkpoints", "magictime")}
        for paths in self.folders.values():
            paths.append(str(self.root))
        self.base, self.clip, self.autoencoder = host.call(
            "CheckpointLoaderSimple", ckpt_name=self.name(files["checkpoint"])
        )

    def close(self):
        import comfy.model_management

        from magictime_core.comfyui.loader import cached_motion

        for paths in self.folders.values():
            paths.remove(str(self.root))
        comfy.model_management.unload_all_models()
        cached_motion.cache_clear()
        vars(self).clear()

    def name(self, path):
        return weights_in(path).relative_to(self.root).as_posix()

    def adapted(self, case):
        files = {f"{kind}_adapter": self.name(path) for kind, path in kit.adapters(case).items()}
        files["motion_module"] = self.name(kit.weights()["motion_module"])
        model, clip = self.host.call("MagicAdapterLoader", model=self.base, clip=self.clip, **NO_FILES | files)
        self.held = model, clip  # as the server's cache would; the host unloads what nothing holds
        return model if self.tuned else on_host_route(model), clip

    def encode(self, clip, prompt, negative_prompt=""):
        return self.host.call(
            "MagicTextEncode", clip=clip, prompt=prompt, negative_prompt=negative_prompt, official=True
        )

    def text(self, case):
        positive, _ = self.encode(self.adapted(case)[1], case["settings"]["prompt"])
        return {"embedding": positive[0][0]}

    def unet(self, case):
        """Called from inside a sampler, which is where the host has the model loaded and its hooks in place."""
        import comfy.sample

        clips, found = kit.given(case, "latents"), []
        x, text = kit.as_frames(clips), kit.given(case, "context").repeat_interleave(clips.shape[2], 0)

        def predict(guider, sigmas, extra, *_):
            options = extra["model_options"]["transformer_options"] | {"cond_or_uncond": [0] * len(clips)}
            timesteps = torch.full([len(x)], float(case["settings"]["timestep"]))
            found.append(guider.inner_model.diffusion_model(x, timesteps, text, transformer_options=options))
            return x

        sampler, texts = SimpleNamespace(sample=predict), [[text, {}]]
        comfy.sample.sample_custom(self.adapted(case)[0], x, 1.0, sampler, torch.ones(2), texts, texts, x)
        return {"noise_prediction": kit.as_clips(found[0], len(clips))}

    def sampled(self, model, texts, noise, steps, cfg):
        from magictime_core.comfyui.backbone import HostBackbone

        request = Request(steps=steps, cfg=cfg, frames=noise.shape[1], size=(8 * noise.shape[3], 8 * noise.shape[2]))
        return sample(HostBackbone(model, self.autoencoder, *texts), request, noise=noise)

    def sample(self, case):
        def record(step):
            inputs.append(kit.as_clips(step["input"]) / (1 + step["sigma"][0] ** 2).sqrt())
            return step["denoised"]

        given, (model, clip), inputs = case["settings"], self.adapted(case), []
        model.set_model_sampler_post_cfg_function(record)
        texts, noise = self.encode(clip, given["prompt"], given["negative_prompt"]), kit.given(case, "noise")
        latents = self.sampled(model, texts, noise[0], given["steps"], given["guidance_scale"])[None]
        return {"latents": latents, "after_each_step": torch.stack([*inputs[1:], latents])}

    def schedule(self, case):
        """The sigmas that the sampler asks for, and the timesteps that the host would give the UNet for them."""

        def record(_, call):
            sigmas.append(call["timestep"][0])
            return call["input"]

        (model, _), sigmas, texts = self.adapted(case), [], [[torch.zeros(1, 77, 768), {}]]
        model.set_model_unet_function_wrapper(record)
        self.sampled(model, [texts, texts], torch.zeros(4, 1, 8, 8), case["settings"]["steps"], 1.0)
        sigmas = torch.stack(sigmas)
        return {"timesteps": model.model.model_sampling.timestep(sigmas), "alphas_cumprod": 1 / (1 + sigmas**2)}

    def vae(self, case):
        from magictime_core.comfyui.pictures import decode

        latents = self.base.model.process_latent_out(kit.as_frames(kit.given(case, "latents")))
        frames = decode(self.autoencoder, latents) if self.tuned else self.autoencoder.decode(latents)
        return {"pixels": kit.as_clips(frames.permute(0, 3, 1, 2))}
