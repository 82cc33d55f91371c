"""Typed groups of settings, and their TOML form."""

import difflib
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import tomlkit
import tomlkit.items
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cucssod.errors import InputError
from cucssod.files import read_text

Table = dict[str, Any]
Fraction = Annotated[float, Field(ge=0, le=1)]


class ConfigModel(BaseModel):
    """A TOML table. The docstring under each field becomes its comment in `cucssod config`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    def to_toml(self) -> str:
        """Return all settings as a TOML document, each preceded by its description as a comment."""
        document = tomlkit.document()
        self._fill_table(document)
        return document.as_string()

    def _fill_table(self, table: tomlkit.TOMLDocument | tomlkit.items.Table) -> None:
        values, subtables = self.model_dump(mode="json"), {}
        for key, field in type(self).model_fields.items():
            if isinstance(section := getattr(self, key), ConfigModel):
                subtables[key] = tomlkit.table(is_super_table=False)
                section._fill_table(subtables[key])
                continue
            for line in textwrap.wrap(" ".join((field.description or "").split()), 100):
                table.add(tomlkit.comment(line))
            table[key] = _build_inline_item(values[key])
        table.update(subtables)


def _build_inline_item(value: Any) -> Any:
    """Return `value` as a one-line TOML item. A dict would otherwise get a header, apart from its comment."""
    array = tomlkit.array()
    array.append(value)
    return array[0]


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Fix it, or start from the output of `cucssod config`."
        ) from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `views.scale=[1,1]` into ("views.scale", [1, 1]). A value that is not valid TOML is a string."""
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set {text}: write it as KEY=VALUE, such as --set optimizer.rate=0.001.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def unflatten_table(dotted: Mapping[str, Any]) -> Table:
    """Convert dotted keys to nested tables: {"a.b": 1} becomes {"a": {"b": 1}}."""
    table: Table = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        table = merge_tables(table, value)
    return table


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `table`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def merge_tables(base: Table, overrides: Table) -> Table:
    """Return `base` with `overrides` applied recursively."""
    result = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_tables(base[key], value) if both_tables else value
    return result


def validate_table[ConfigT: ConfigModel](settings_class: type[ConfigT], table: Table, origin: str) -> ConfigT:
    """Return `table` as a `settings_class`. An InputError names `origin`, the source of the latest overrides."""
    try:
        return settings_class.model_validate(table)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        key = next(flatten_table({key: error["input"]}), (key, None))[0]
        suggestions = difflib.get_close_matches(key, list(_iterate_keys(settings_class)), n=1, cutoff=0.7)
        hint = f"Did you mean {suggestions[0]}? " if suggestions else ""
        raise InputError(f"{origin}: {key} is not a setting of this method. {hint}`cucssod config` lists the settings.")
    if error["type"] == "value_error":
        raise InputError(f"{origin}: {error['ctx']['error']}")
    raise InputError(f"{origin}: {key} cannot be {error['input']!r}. {error['msg']}; `cucssod config` describes it.")


def _iterate_keys(settings_class: type[ConfigModel]) -> Iterator[str]:
    for name, field in settings_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigModel):
            yield from (f"{name}.{key}" for key in _iterate_keys(field.annotation))
        else:
            yield name
