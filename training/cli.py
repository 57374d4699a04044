"""The trainer's command line, installed as `magictime-train`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from magictime_core.cli.output import messages, print_json, results, run
from magictime_core.errors import MagicTimeError
from magictime_core.util.files import expanded
from magictime_core.weights.kinds import ADAPTER_KINDS

from .config import Config, load_config, merged, parse_assignments

log = logging.getLogger(__name__)
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class EachOptionOnce(TyperCommand):
    """Of a repeated option, the last would win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not option.multiple:
                advice = " Put the clips under one folder: its sub-folders are read too." * (option.name == "data")
                raise MagicTimeError(f"{option.opts[0]} is given {count} times, and takes one value.{advice}")
        return super().parse_args(ctx, args)


@app.command(cls=EachOptionOnce)
def train_adapters(
    file: Annotated[Path | None, Argument(metavar="[CONFIG]", help="A YAML file of settings.")] = None,
    data: Annotated[Path | None, Option(help="A folder of clips with caption files, a dataset, or a CSV.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the adapters. The same command resumes in it.")] = None,
    model: Annotated[str | None, Option(help="sd15, release, mini, a video transformer, a folder or a file.")] = None,
    style: Annotated[str | None, Option(help="Train on one of the release's three checkpoints.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Train on this SD1.5 checkpoint.")] = None,
    vae: Annotated[str | None, Option(help="Encode the clips with this VAE: a file or a repository.")] = None,
    text_encoder: Annotated[str | None, Option(help="A video transformer's text encoder: likewise.")] = None,
    preset: Annotated[str | None, Option(help="24gb, 8gb, paper and others. By default, one that fits.")] = None,
    caption: Annotated[str | None, Option(help="The caption of every clip that has none.")] = None,
    stages: Annotated[str | None, Option(help="Some of spatial,temporal,text.")] = None,
    start_from: Annotated[str | None, Option(help="Continue from adapters: release, mini or a folder.")] = None,
    steps: Annotated[int | None, Option(help="Steps of each stage. More steps extend a finished run.")] = None,
    seed: Annotated[int | None, Option(help="Decides every random choice.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, as in temporal.rank=16.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the frames that would be learned from, and stop.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run in --out.")] = False,
    json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train MagicTime's three adapters. With no arguments, train mini's on the built-in footage."""
    named = {"data": data, "out": out, "model": model, "style": style, "checkpoint": checkpoint, "preset": preset}
    named |= {"caption": caption, "stages": stages, "start_from": start_from, "vae": vae, "text_encoder": text_encoder}
    overrides: dict[str, Any] = {key: value for key, value in {**named, "seed": seed}.items() if value is not None}
    if steps is not None:
        overrides |= {kind: {"steps": steps} for kind in ADAPTER_KINDS}
    assigned = parse_assignments(assignments or [])
    for key in sorted(overrides.keys() & assigned.keys() - set(ADAPTER_KINDS)):
        log.warning("--%s has no effect: --set %s takes its place.", key.replace("_", "-"), key)
    if dry_run and overwrite:
        log.warning("--overwrite has no effect: a dry run leaves --out alone.")
    config = load_config(file, merged(overrides, assigned))

    if dry_run:
        from .dry_run import plan, report

        document = plan(config, with_page=True)
        summary = report(document)
    else:
        from .recipe import train
        from .record import PAGE

        try:
            record = train(config, overwrite=overwrite)
        except KeyboardInterrupt:
            messages.print(f"Stopped. Run again{' without --overwrite' * overwrite} to go on from the last checkpoint.")
            raise
        document = {"out": str(config.out), "stages": record.stages, "history": record.history.model_dump(mode="json")}
        summary = f"Done. Compare the steps in {config.out / PAGE}\n"
        summary += f'Try: magictime generate "your prompt" {generate_options(config)} --out clip.mp4'
    from accelerate import PartialState

    if PartialState().is_main_process:
        print_json(document) if json else results.print(summary)


def generate_options(config: Config) -> str:
    """Adapters give their base by name alone, so one that lies elsewhere on this disk has to be pointed out."""
    model = config.model if config.model != "mini" and expanded(config.model).exists() else None
    options = {"adapters": config.out, "model": model, "checkpoint": config.checkpoint, "vae": config.vae}
    options["text-encoder"] = config.text_encoder
    return " ".join(f'--{name} "{value}"' for name, value in options.items() if value)


def main() -> None:
    run(app)
