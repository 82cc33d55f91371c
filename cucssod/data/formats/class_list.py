"""Parsing class lists and class tables, for YOLO labels and for masks."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cucssod.errors import InputError
from cucssod.files import read_text

MAX_LINE_LENGTH, MAX_FILE_BYTES = 1000, 4 * 2**20
IGNORED_NAMES = ("void", "ignore")
RESERVED_NAMES = ("background", "_background_", "unlabeled", "unlabelled", *IGNORED_NAMES)
# "#1 bolt" and "C#" are names, and "#804080" is a color.
COMMENT = re.compile(r"^(#(?![0-9a-fA-F]{6}\b|\d{1,3}\b|[,;\t]|$)|//|```).*|\s#(?![0-9a-fA-F]{6}\b|\s?\d|$).*")
HEX_COLOR = re.compile(r"#([0-9a-fA-F]{6})\b")
INTEGER = re.compile(r"[(\[]?(\d{1,9})(?:[.,]0+)?[)\]]?")
CHANNELS = ("red", "green", "blue")

HEADER_WORD = r"(class(es)?|labels?|names?|categor(y|ies)|ids?|index|values?|pixel|colou?r|rgb|[rgb]|object|list|of)"
HEADER = re.compile(rf"(?!(object|pixel|colou?r|list)$)({HEADER_WORD} ?)+")
TITLE = re.compile(r"(?i).*(\bclasses\b.*|\b(class|label) (names|list)\b.*|\w:)|[-=_]{3,}")
# These are headers in some lists and classes in others, such as the fields of an identity card.
AMBIGUOUS_HEADER = re.compile(r"name|label|id|category|value|index|.+ (labels|categories)")
# The header cells of each column role, by decreasing priority.
NAME_COLUMNS = (r"((class|label|object) ?)?names?", r"category ?names?|class(es)?|labels?", r"categor(y|ies)|object")
ID_COLUMNS = (
    r"(\w+ )?value|pixel|gr[ae]y( level)?",
    r"((class|label|category|train) ?)?(id|index|idx)|(class|label) (number|no)|class|label|code",
    r"number|no|nr",
)
STATISTIC_COLUMN = re.compile(r"(.* )?(count|pixels|images|instances|frequency|weight|ratio|area)")

_SEPARATOR = r"[,:;\s]+"
_COLOR = rf"[(\[]?(?P<red>\d{{1,3}}){_SEPARATOR}(?P<green>\d{{1,3}}){_SEPARATOR}(?P<blue>\d{{1,3}})[)\]]?"
_ID, _NAME = r"(?P<id>\d{1,5})", r"(?P<name>.*?[^,:;\s])"
_DELIMITER = r"(?: *[,:;=\t]\s*| +(?:-|->) +)"
# A number that only a space separates from the name may be part of the name.
SPACED_PREFIX, SPACED_SUFFIX = re.compile(rf"{_ID} +{_NAME}"), re.compile(rf"{_NAME} +{_ID}")
LINE_FORMATS = (
    re.compile(rf"(?:{_ID}{_SEPARATOR})?{_NAME}{_SEPARATOR}{_COLOR}(:.*)?"),
    re.compile(rf"{_COLOR}{_SEPARATOR}(?P<name>.+)"),
    re.compile(rf"{_ID}(?:{_DELIMITER}|\)\s*|\.(?!\d)\s*){_NAME}"),
    re.compile(rf"{_NAME}{_DELIMITER}{_ID}"),
    SPACED_PREFIX,
    SPACED_SUFFIX,
)


class ClassEntry(NamedTuple):
    id: int
    name: str
    color: tuple[int, ...] = ()


class ClassList(NamedTuple):
    entries: list[ClassEntry]
    alternative: Sequence[ClassEntry] = ()  # a less likely interpretation of the same file
    ambiguity: str = ""  # why there are two, and how to edit the file so that there is one


def read_class_list(path: Path) -> ClassList:
    """Return the classes of a text or CSV file. A class without an explicit id has its index, from 0."""
    source_lines = [line.strip() for line in read_text(path, MAX_FILE_BYTES).strip().splitlines()]
    # Spreadsheets have a title and an empty row above the header.
    is_filled = [bool(line.strip(',;"')) for line in source_lines[:4]]
    if is_filled == [True, False, True, True] and HEADER.fullmatch(_normalize_header(source_lines[2])):
        source_lines = source_lines[2:]
    lines = [COMMENT.sub("", line).strip() for line in source_lines if line != "__ignore__"]
    # A lone "#" is a class only in a list of characters.
    lines = [line for line in lines if line and (line != "#" or sum(len(other) == 1 for other in lines[:200]) > 9)]
    if len(lines) == 1:
        lines = _split_inline_list(lines[0])
    if not lines:
        return ClassList([])
    if len(longest := max(lines, key=len)) > MAX_LINE_LENGTH:
        raise InputError(
            f"{path}: the line {longest[:40]!r} exceeds {MAX_LINE_LENGTH} characters. Write one class per line."
        )
    is_csv = path.suffix.lower() == ".csv"
    if is_csv and (
        unclosed := [line for line in lines if re.search(r'(^|[,;\t]) *"[^"]*$', line) and line.count('"') % 2]
    ):
        raise InputError(f"{path}: the line {unclosed[0]!r} has an unclosed quote. Write each class on one line.")
    rows = _split_rows(path, lines)
    multi_cell_rows = [row for row in rows if len(list(filter(None, row))) > 1]
    is_table = multi_cell_rows and (is_csv or _find_columns(multi_cell_rows[0], NAME_COLUMNS))
    if is_table and (entries := _parse_table(path, rows)):
        return _add_ordinal_alternative(entries)
    if is_csv and rows:
        lines = [next(filter(None, row)) for row in rows]
        lines = lines[len(lines) > 1 and bool(AMBIGUOUS_HEADER.fullmatch(_normalize_header(lines[0]))) :]
    lines = _strip_list_syntax(lines)
    return _parse_numbered_lines(path, lines) or _parse_plain_lines(lines, source_lines)


def _split_inline_list(line: str) -> list[str]:
    """Split `cat, dog` or `names: ['cat', 'dog']` into names."""
    is_one_entry = any(line_format.fullmatch(line[:MAX_LINE_LENGTH]) for line_format in LINE_FORMATS[:4])
    if is_one_entry and not re.search(r", *\d+: *\w", line):
        return [line]
    items = match[1] if (match := re.fullmatch(r"(?:\w+ ?[:=] ?)?[\[{](.*)[\]}]", line)) else line
    return [name.strip() for name in re.findall(r"""\s*("[^"]*"|'[^']*'|[^,;\t]+)""", items) if name.strip()]


def _strip_list_syntax(lines: list[str]) -> list[str]:
    """Remove headers, and the brackets, bullets and trailing commas of a list that was copied from code."""
    if len(lines) > 2 and re.fullmatch(r"(\w+ ?[:=] ?)?[\[{]", lines[0]) and lines[-1] in ("]", "}"):
        lines = lines[1:-1]
    start = 0
    while start < len(lines) - 1 and _is_header(lines[start], lines[start + 1]):
        start += 1
    lines = lines[start:]
    if all(line.startswith(("- ", "* ")) for line in lines):
        lines = [line[2:].strip() for line in lines]
    if len(lines) > 1 and all(line.endswith((",", ";")) for line in lines[:-1]):
        lines = [line.rstrip(",;") for line in lines]
    return lines


def _normalize_header(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _is_header(line: str, next_line: str) -> bool:
    words = _normalize_header(line)
    if AMBIGUOUS_HEADER.fullmatch(words) and not line.endswith(":"):
        return next_line.lower() in RESERVED_NAMES
    # A single letter is a class, and a line with a number may be a numbered class.
    is_title = TITLE.fullmatch(line) and not re.search(r"\d:+$", line)
    return bool(is_title or (len(words) > 3 and HEADER.fullmatch(words)) or re.fullmatch(r"[-=]{3,}", next_line))


def _strip_quotes(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text)


def _expand_hex_colors(text: str) -> str:
    return HEX_COLOR.sub(lambda match: " ".join(map(str, bytes.fromhex(match[1]))), text)


def _index_names(names: Sequence[str]) -> list[ClassEntry]:
    return [ClassEntry(index, _strip_quotes(name)) for index, name in enumerate(names) if name]


def _parse_plain_lines(names: list[str], source_lines: list[str]) -> ClassList:
    entries = _index_names(names)
    if len(names) > 1:
        ambiguity = (
            f"the first line, {names[0]!r}, may be a header or class 0. Remove a header, or write the id before each "
            f"name, as in `0: {names[0]}`."
        )
        if AMBIGUOUS_HEADER.fullmatch(_normalize_header(names[0])):
            return ClassList(_index_names(names[1:]), entries, ambiguity)
        if len(names) > 2 and names[1].lower() == "background" and names[0].lower() not in RESERVED_NAMES:
            return ClassList(entries, _index_names(names[1:]), ambiguity)
    # Some tools count a blank line as a class. That is no risk if one follows every name, or beside comments.
    span = source_lines[source_lines.index(names[0]) :] if names and names[0] in source_lines else []
    if (
        "" in span
        and list(filter(None, span)) == names
        and any(span[index] for index in range(1, len(span)) if span[index - 1])
    ):
        ambiguity = (
            f"a blank line follows {span[span.index('') - 1]!r}, and tools differ on whether it takes a class id. "
            "Remove the line, or put a name there."
        )
        return ClassList(entries, _index_names(span), ambiguity)
    return ClassList(entries)


def _parse_numbered_lines(path: Path, lines: list[str]) -> ClassList | None:
    """Return None unless the lines have ids or colors."""
    expanded_lines = list(map(_expand_hex_colors, lines))
    for line_format in LINE_FORMATS:
        matches = [line_format.fullmatch(line) for line in expanded_lines]
        entries = [
            ClassEntry(
                int(groups.get("id") or index),
                _strip_quotes(groups["name"]),
                tuple(int(groups[channel]) for channel in CHANNELS if channel in groups),
            )
            for index, groups in enumerate(match.groupdict() for match in matches if match)
        ]
        if not entries or not _has_ids(entries, line_format):
            continue
        has_zero = any(entry.id == 0 for entry in entries)
        has_title = len(entries) > 1 and _has_consecutive_ids(entries, 0) and not (matches[0] or entries[0].color)
        if all(matches[has_title and lines[0].lower() not in RESERVED_NAMES :]):
            is_explicit = entries[0].color or (has_zero and line_format not in (SPACED_PREFIX, SPACED_SUFFIX))
            if not (is_explicit or _has_consecutive_ids(entries, 0) or _has_consecutive_ids(entries, 1)):
                ambiguity = (
                    f"the number in {lines[-1]!r} may be a class id or part of the name. Write each line as "
                    "`id: name`, and include id 0, as in `0: cat`."
                )
                return ClassList(entries, _index_names(lines), ambiguity)
            return _add_ordinal_alternative(entries)
        # As plain names, the lines would get other ids than the numbers that most of them have.
        if has_zero and 2 * len(entries) > len(lines):
            line = lines[matches.index(None, has_title and not all(matches[1:]))]
            raise InputError(f"{path}: the line {line!r} lacks the id or color that the others have. Add it.")
    return None


def _has_ids(entries: Sequence[ClassEntry], line_format: re.Pattern[str]) -> bool:
    """Return false for numbers that belong to the names, as in `grade 0`, `grade 1` or `20 km/h`, `30 km/h`."""
    if line_format not in (SPACED_PREFIX, SPACED_SUFFIX):
        return True
    name_counts, first = Counter(entry.name for entry in entries), min(entries)
    if first.id == 0 and first.name.lower() in RESERVED_NAMES:
        return True
    if len({entry.id for entry in entries}) < len(entries) or name_counts[first.name] > 1:
        return False
    if line_format is SPACED_PREFIX:
        return len(entries) > 1 or first.id != 1
    return len(name_counts) == len(entries) > 1 and (first.id == 0 or _has_consecutive_ids(entries, 1))


def _has_consecutive_ids(entries: Sequence[ClassEntry], first_id: int) -> bool:
    return all(entry.id == index for index, entry in enumerate(entries, first_id))


def _add_ordinal_alternative(entries: list[ClassEntry]) -> ClassList:
    if not _has_consecutive_ids(entries, 1):
        return ClassList(entries)
    ambiguity = "the classes are numbered from 1, but class ids usually start at 0. Write the ids that the labels use."
    return ClassList(entries, [entry._replace(id=entry.id - 1) for entry in entries], ambiguity)


def _split_rows(path: Path, lines: list[str]) -> list[list[str]]:
    delimiter = max(",;\t|", key=lambda character: sum(character in line for line in lines))
    try:
        # Each line is parsed alone, so that an unmatched quote cannot absorb the following classes.
        rows = [
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines if line[:4] != "sep="
        ]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Write one class per line.") from None
    return list(filter(any, ([cell.strip() for cell in row] for row in rows)))


def _parse_table(path: Path, rows: list[list[str]]) -> list[ClassEntry]:
    """Return no entries if the table has neither a header nor numbers."""
    # Titles and the header precede the first row that has a name and a number.
    start = next((index for index, row in enumerate(rows) if all(_split_cells(row))), None)
    header_index = next(
        (index for index, row in enumerate(rows[: start or 4]) if _find_columns(row, NAME_COLUMNS)), None
    )
    if start == 0 or header_index is None or header_index == len(rows) - 1:
        return [] if start is None else _parse_rows_by_content(path, rows[max(0, start - 1)], rows[start:])
    header, body = rows[header_index], rows[header_index + 1 :]
    if not any(any(row[len(header) :]) for row in body) and (entries := _parse_rows_by_header(path, header, body)):
        return entries
    return _parse_rows_by_content(path, header, body)


def _find_columns(header: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the header cells that match the first of `patterns` that matches any."""
    cells = list(map(_normalize_header, header))
    matches = ([index for index, cell in enumerate(cells) if re.fullmatch(pattern, cell)] for pattern in patterns)
    return next(filter(None, matches), [])


def _parse_rows_by_header(path: Path, header: list[str], rows: list[list[str]]) -> list[ClassEntry]:
    """Return no entries if the numbers are in columns that the header does not identify."""
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    name_column = _find_columns(header, NAME_COLUMNS)[-1]
    # Only a column with numbers can hold ids or colors, whatever its header says.
    numeric_header = [
        (_normalize_header(cell) or "number")
        if index != name_column and any(_split_cells([row[index]])[1] for row in rows)
        else ""
        for index, cell in enumerate(header)
    ]
    id_columns = _find_columns(numeric_header, ID_COLUMNS)
    color_columns = [
        index for channel in CHANNELS for index in _find_columns(numeric_header, [f"{channel}|{channel[0]}"])
    ]
    color_columns = color_columns or _find_columns(numeric_header, [r"(.* )?(colou?r|rgb|hex)( .*)?"])[:1]
    id_columns = [index for index in id_columns if index not in color_columns]
    is_statistic = (not cell or STATISTIC_COLUMN.fullmatch(cell) for cell in numeric_header)
    if not (id_columns or color_columns or all(is_statistic)):
        return []
    entries = []
    for index, row in enumerate(rows):
        ids, color = (
            [value for column in columns for value in _split_cells([row[column]])[1]]
            for columns in (id_columns, color_columns)
        )
        if not row[name_column] or len(ids) != len(id_columns) or len(color) != 3 * bool(color_columns):
            raise _build_row_error(path, row)
        if len(set(ids)) > 1:
            names = " and ".join(repr(header[column]) for column in id_columns)
            raise InputError(f"{path}: the columns {names} give different ids. Keep the one that the labels use.")
        entries.append(ClassEntry(ids[0] if ids else index, row[name_column], tuple(color)))
    return entries


def _parse_rows_by_content(path: Path, header: list[str], rows: list[list[str]]) -> list[ClassEntry]:
    """Take the first text of each row as its name, and its numbers as its id, its color or both."""
    is_id_last = re.search(r"(?i)\b(b|blue|colou?r|rgb)\b.*(id|value|index)\b", " ".join(header))
    number_count, entries = len(_split_cells(rows[0])[1]), []
    for index, row in enumerate(rows):
        texts, numbers = _split_cells(row)
        if not (len(numbers) == number_count in (1, 3, 4) and 0 < len(texts) < max(len(header), len(rows[0]))):
            raise _build_row_error(path, row)
        class_id = index if number_count == 3 else numbers.pop(-1 if is_id_last else 0)
        entries.append(ClassEntry(class_id, texts[0], tuple(numbers)))
    return entries


def _split_cells(row: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the texts and the integers of a row. A color gives three integers."""
    texts, numbers = [], list[int]()
    for cell in filter(None, row):
        if match := re.fullmatch(_COLOR, _expand_hex_colors(cell)) or INTEGER.fullmatch(cell):
            numbers += map(int, match.groups())
        else:
            texts.append(cell)
    if len(numbers) == 2 and not texts:  # an id, and a name that is a number
        return [list(filter(None, row))[1]], numbers[:1]
    return texts, numbers


def _build_row_error(path: Path, row: Sequence[str]) -> InputError:
    return InputError(
        f"{path}: the row {', '.join(row)!r} cannot be parsed. Give every row a name and either its id, its red, "
        "green and blue, or both. Put a name that contains a comma in quotes."
    )
