"""The trainer's command line, installed as `magictime-train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from magictime_core.cli.output import messages, print_json, results, run
from magictime_core.weights.kinds import ADAPTER_KINDS

from .config import load_config, merged, parse_assignments

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def train_adapters(
    file: Annotated[Path | None, Argument(metavar="[CONFIG]", help="A YAML file of settings.")] = None,
    data: Annotated[Path | None, Option(help="A folder of clips with caption files, a dataset, or a CSV.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the adapters. The same command resumes in it.")] = None,
    model: Annotated[str | None, Option(help="sd15, release, mini, a video transformer, or a folder.")] = None,
    style: Annotated[str | None, Option(help="Train on one of the release's three checkpoints.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Train on this SD1.5 checkpoint.")] = None,
    preset: Annotated[str | None, Option(help="24gb, 8gb, paper and others. By default, one that fits.")] = None,
    caption: Annotated[str | None, Option(help="The caption of every clip that has none.")] = None,
    stages: Annotated[str | None, Option(help="Some of spatial,temporal,text.")] = None,
    start_from: Annotated[str | None, Option(help="Continue from adapters: release, mini or a folder.")] = None,
    steps: Annotated[int | None, Option(help="Steps of each stage.")] = None,
    seed: Annotated[int | None, Option(help="Decides every random choice.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, as in temporal.rank=16.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show each clip's frames and strategy, and stop.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run in --out.")] = False,
    json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train MagicTime's three adapters. With no arguments, train mini's on the built-in footage."""
    named = {"data": data, "out": out, "model": model, "style": style, "checkpoint": checkpoint, "preset": preset}
    named |= {"caption": caption, "stages": stages, "start_from": start_from}
    overrides: dict[str, Any] = {key: value for key, value in {**named, "seed": seed}.items() if value is not None}
    if steps is not None:
        overrides |= {kind: {"steps": steps} for kind in ADAPTER_KINDS}
    config = load_config(file, merged(overrides, parse_assignments(assignments or [])))

    if dry_run:
        from .dry_run import plan, report

        document = plan(config)
        summary = report(document)
    else:
        from .recipe import train

        try:
            document = {"out": str(config.out), "stages": train(config, overwrite=overwrite).stages}
        except KeyboardInterrupt:
            messages.print(f"Stopped. Run again{' without --overwrite' * overwrite} to go on from the last checkpoint.")
            raise
        summary = f'Done. Try: magictime generate "your prompt" --adapters "{config.out}" --out clip.mp4'
    from accelerate import PartialState

    if PartialState().is_main_process:
        print_json(document) if json else results.print(summary)


def main() -> None:
    run(app)
