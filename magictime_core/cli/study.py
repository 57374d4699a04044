"""`magictime study`: the paper's preference study."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from .output import print_json, print_table, results, track

log = logging.getLogger(__name__)
study = typer.Typer(no_args_is_help=True, help="Ask people which method's clips they prefer.")


@study.command()
def make(
    methods: Annotated[list[Path], typer.Argument(help="A folder for each method, with clips of the same names.")],
    out: Annotated[Path, typer.Option(help="A new folder for the page, its key and the answers.")] = Path("study"),
    prompts: Annotated[Path | None, typer.Option(help="The prompts, unless the clips record their own.")] = None,
    form: Annotated[
        Literal["pick", "rate"], typer.Option(help="Pick the best clip, or rate each from 1 to 5.")
    ] = "pick",
    sets: Annotated[int, typer.Option(min=1, max=500, help="The most prompts to ask about.")] = 15,
    seed: Annotated[int, typer.Option(help="Decides which prompts are drawn.")] = 0,
) -> None:
    """Build the questionnaire as a static page."""
    from ..evaluation.sets import find_sets
    from ..evaluation.study import make_study
    from ..pipeline.prompt_lists import read_prompts

    texts = read_prompts(prompts) if prompts else []
    key = make_study(find_sets(methods), texts, out, form, sets, seed, track)
    results.print(f"Sets: {len(key.questions)}, each of {len(key.methods)} clips. Share only {out / 'page'}.")
    results.print(f"Put the files that participants save in {out / 'answers'}, then run: magictime study tally {out}")


@study.command()
def tally(
    folder: Annotated[Path, typer.Argument(help="The folder that `study make` wrote.")] = Path("study"),
    answers: Annotated[Path | None, typer.Option(help="The saved answers, if not in FOLDER/answers.")] = None,
    plot: Annotated[Path | None, typer.Option(help="An SVG file for the plot, in place of FOLDER/tally.svg.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file named by --plot.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Count the saved answers, and plot them with intervals."""
    from ..evaluation.outputs import check_output
    from ..evaluation.study import Key, read_document
    from ..evaluation.tally import answer_files, count_answers, describe, write_plot

    if overwrite and not plot:
        log.warning("--overwrite has no effect without --plot: tally.svg is always drawn again, unless it was edited.")
    key = read_document(folder / "key.json", Key, "a study's key")
    files = answer_files(answers or folder / "answers")
    counted = count_answers(key, files)
    plot, overwrite = (plot, overwrite) if plot else (folder / "tally.svg", True)
    check_output(plot, (".svg",), overwrite, files)
    write_plot(plot, key, counted)
    if as_json:
        print_json({"form": key.form, "plot": str(plot), **counted.document()})
        return
    title, figure = describe(key, counted)
    rows = [[name, *(format(each, figure) for each in row.values())] for name, row in counted.results.items()]
    results.print(title)
    print_table([["", *key.methods], *rows])
    for reason in counted.set_aside.values():
        results.print(f"Set aside: {reason}")
    results.print(f"Plotted in {plot}.")
