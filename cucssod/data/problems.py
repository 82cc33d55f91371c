"""Problems in a dataset. `check` lists all of them; the other commands stop at the first fatal one."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cucssod.errors import InputError

log = logging.getLogger(__name__)
Kind = Literal[
    "unreadable labels", "invalid box", "invalid mask", "missing image", "unreadable image", "wrong size",
    "empty box", "repeated box", "duplicate image", "near-duplicate image", "unused labels",
    "crowd region", "ignore region", "rejected pseudo-label", "damaged video",
]  # fmt: skip
# Continuing despite these would train objects as background, or evaluate against wrong ground truth.
FATAL_KINDS: tuple[Kind, ...] = ("unreadable labels", "invalid box", "invalid mask", "missing image", "wrong size")


class RecordError(ValueError):
    """A record is invalid. The message has the cause and the fix, and the reader adds the location."""


@dataclass(frozen=True)
class Problem:
    kind: Kind
    file: str
    id: int | str | None  # a COCO record's id, a YOLO row's line, or the index of an XML file's object
    message: str  # names the file, the cause and the fix


def group_by_kind(problems: Iterable[Problem]) -> dict[Kind, list[Problem]]:
    """Return the problems of each kind, with FATAL_KINDS first."""
    groups: dict[Kind, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.kind, []).append(problem)
    return dict(sorted(groups.items(), key=lambda group: group[0] not in FATAL_KINDS))


def select_examples(problems: Sequence[Problem], example_count: int) -> list[Problem]:
    """Return up to `example_count` problems, so that a frequent cause does not hide a rare one."""
    occurrences, ranks = Counter[str](), []
    for problem in problems:
        # A message's last sentence is the fix, which identifies the cause.
        fix = re.sub(r"\d+", "", problem.message.replace(problem.file, "").rpartition(". ")[2])
        ranks.append(occurrences[fix])
        occurrences[fix] += 1
    return [problems[index] for index in sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:example_count])]


def raise_or_warn(problems: Iterable[Problem]) -> None:
    """Raise InputError for a fatal problem, or else log one warning per kind."""
    for kind, (first, *others) in group_by_kind(problems).items():
        message = first.message + (f" `cucssod check` lists {len(others)} more like it." if others else "")
        if kind in FATAL_KINDS:
            raise InputError(message)
        log.warning(message)
