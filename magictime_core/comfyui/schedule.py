"""Our noise schedule as ComfyUI's `model_sampling`, so that every sampler node uses it."""

from comfy.model_patcher import ModelPatcher
from comfy.model_sampling import EPS, V_PREDICTION, ModelSamplingDiscrete

from ..model.card import Objective
from ..schedule import all_sigmas


class PredictsNoise(ModelSamplingDiscrete, EPS):
    pass


class PredictsVelocity(ModelSamplingDiscrete, V_PREDICTION):
    pass


def objective_of(model: ModelPatcher) -> Objective:
    return "velocity" if isinstance(model.get_model_object("model_sampling"), V_PREDICTION) else "noise"


def set_schedule(model: ModelPatcher, objective: Objective) -> None:
    schedule: ModelSamplingDiscrete = {"noise": PredictsNoise, "velocity": PredictsVelocity}[objective]()
    schedule.set_sigmas(all_sigmas(objective))
    model.add_object_patch("model_sampling", schedule)
