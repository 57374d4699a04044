"""What was seen as a run went: its losses, and snapshots of some steps. It is kept in `training.json`."""

from pydantic import BaseModel, Field

PREVIEWS, STEPS = "previews", "steps"
Curves = dict[str, dict[int, float]]  # by stage, then by step


class Preview(BaseModel):
    number: int
    prompt: str
    old: bool  # whether the starting adapters knew the prompt
    score: float


class Snapshot(BaseModel):
    stage: str = Field(pattern=r"^[a-z+]+$")  # it names files, so it must not lead out of their folder
    step: int
    ends_stage: bool = False
    kept: bool = False  # whether its adapters are in `folder`
    previews: list[Preview] = []

    @property
    def folder(self) -> str:
        return f"{STEPS}/{self.stage}-{self.step:06}"

    def preview_file(self, number: int) -> str:
        return f"{PREVIEWS}/{self.stage}-{self.step:06}-{number}.gif"


class History(BaseModel):
    losses: Curves = {}
    held_out: Curves = {}
    held_out_frames: bool = False  # whether those are of unused frames, as no clip could be spared
    snapshots: list[Snapshot] = []  # in the order of their taking

    def rewind(self, stage: str, step: int) -> list[Snapshot]:
        """Forget what came after the step that a stage resumes from. From 0, its settings may be new: forget all.

        Returns the snapshots that went.
        """
        for curves in self.losses, self.held_out:
            curves[stage] = {at: value for at, value in curves.get(stage, {}).items() if at <= step}
        later = [each for each in self.snapshots if each.stage == stage and (each.step > step or not step)]
        self.snapshots = [each for each in self.snapshots if each not in later]
        return later

    def surplus(self, limit: int) -> list[Snapshot]:
        """The kept snapshots to give up so that `limit` remain. The ends of stages go last, and the newest never."""
        places = [place for place, each in enumerate(self.snapshots) if each.kept]
        given_up = []
        while len(places) > max(limit, 1):
            gaps = {place: after - before for before, place, after in zip([-1, *places], places, places[1:])}
            place = min(gaps, key=lambda place: (self.snapshots[place].ends_stage, gaps[place]))
            places.remove(place)
            given_up.append(self.snapshots[place])
        return given_up
