"""The Typer application. Each command has its own module."""

from typing import Annotated

import typer
from typer import Option

from cucssod.cli.check import check
from cucssod.cli.config import config
from cucssod.cli.demo import demo
from cucssod.cli.evaluate import evaluate
from cucssod.cli.export import export
from cucssod.cli.predict import predict
from cucssod.cli.pseudolabel import pseudolabel
from cucssod.cli.select import select
from cucssod.cli.split import split
from cucssod.cli.train import train
from cucssod.cli.uncertainty import uncertainty

app = typer.Typer(
    help="Train an object detector or a semantic segmenter from a few labelled images and many unlabelled ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (check, split, select, train, pseudolabel, uncertainty, evaluate, predict, export, config, demo):
    app.command("eval" if command is evaluate else None)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"cucssod {version('cucssod')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
