"""Train an object detector or a semantic segmenter from a few labelled images and many unlabelled ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cucssod.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from cucssod.commands.check import check
    from cucssod.commands.compare import compare
    from cucssod.commands.config import config
    from cucssod.commands.demo import demo
    from cucssod.commands.evaluate import evaluate
    from cucssod.commands.export import export
    from cucssod.commands.load import load
    from cucssod.commands.predict import predict
    from cucssod.commands.pseudolabel import pseudolabel
    from cucssod.commands.select import select
    from cucssod.commands.split import split
    from cucssod.commands.train import train
    from cucssod.commands.uncertainty import uncertainty

__all__ = [
    "InputError", "Interrupted", "RunError",
    "check", "compare", "config", "demo", "evaluate", "export", "load", "predict", "pseudolabel", "select", "split",
    "train", "uncertainty",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import a command on first use, so that those without a model do not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'cucssod' has no attribute {name!r}")
    return getattr(import_module(f"cucssod.commands.{name}"), name)
