"""Convert a TOML file and command-line overrides to an experiment's `Config` dataclass."""

import contextlib
import dataclasses
import difflib
import math
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

# The annotation is the minimum value that `convert_value` accepts.
Seed = Annotated[int, 0]
PositiveInt = Annotated[int, 1]
IntAtLeastTwo = Annotated[int, 2]
PositiveFloat = Annotated[float, 1e-30]

_ASSIGNMENT_PATTERN = re.compile(r"(?:--)?([A-Za-z_][\w.\[\]-]*)=(.*)", re.DOTALL)


class ConfigError(ValueError):
    """An invalid config, or an input file that it names and that cannot be used."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(error.strerror) from error
    except UnicodeDecodeError as error:
        raise ConfigError("the file is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"not valid TOML: {error}") from error


def convert_value(value_type: Any, value: Any, key: str = "") -> Any:
    """Validate a TOML `value` and convert it to `value_type`. Errors name `key`.

    `value_type` is a dataclass, a list, a `Literal`, a `Path` or a scalar type.
    """
    value_type = _strip_optional(value_type)
    origin, type_args = get_origin(value_type), get_args(value_type)
    if value_type is Path:
        return Path(convert_value(str, value, key)).expanduser().absolute()
    if dataclasses.is_dataclass(value_type) and isinstance(value, dict):
        return _convert_table(value_type, value, f"{key}." if key else "")
    if origin is list and isinstance(value, list):
        return [
            convert_value(type_args[0], item, f"{key}[{i}]") for i, item in enumerate(value)
        ]
    if origin is Literal:
        if value not in type_args:
            hint = format_suggestion(str(value), type_args)
            raise ConfigError(f"'{key}' must be one of {type_args}, not {value!r}{hint}")
        return value
    if origin is Annotated:
        value_type, minimum = type_args
        if not minimum <= convert_value(value_type, value, key) < math.inf:
            bound = f"at least {minimum}" if value_type is int else "finite and above 0"
            raise ConfigError(f"'{key}' must be {bound}, not {value}")
    if type(value) is value_type or (value_type, type(value)) == (float, int):
        return value_type(value)
    raise ConfigError(f"'{key}' must be of type {value_type.__name__}, not {value!r}")


def _convert_table(table_type: Any, table: dict[str, Any], prefix: str) -> Any:
    field_types = {name: _get_field_type(table_type, name, prefix) for name in table}
    for field in dataclasses.fields(table_type):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and field.name not in table:
            raise ConfigError(f"'{prefix}{field.name}' is missing")
    values = {
        name: convert_value(field_types[name], item, prefix + name)
        for name, item in table.items()
    }
    return table_type(**values)


def _strip_optional(value_type: Any) -> Any:
    """Return `T` for `T | None`. TOML has no null, so a key that is given has a value."""
    return get_args(value_type)[0] if isinstance(value_type, UnionType) else value_type


def _get_field_type(table_type: Any, name: str, prefix: str) -> Any:
    field_types = get_type_hints(table_type, include_extras=True)
    if name not in field_types:
        keys = [*field_types] if prefix else [*field_types, "experiment", "output"]
        raise ConfigError(
            f"unknown key '{prefix}{name}'{format_suggestion(name, keys) or '.'} "
            f"The keys are {', '.join(keys)}"
        )
    return field_types[name]


def format_suggestion(
    name: str, candidates: Iterable[str], template: str = "; did you mean {!r}?"
) -> str:
    """Fill `template` with the candidate closest to `name`; return "" if none is close."""
    matches = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0.5)
    return template.format(matches[0]) if matches else ""


def parse_overrides(arguments: list[str]) -> dict[str, list[str]]:
    """Return the tokens given for each key, as `key=value` or `--key value...`."""
    overrides: dict[str, list[str]] = {}
    tokens = None  # The last key's value, which the shell may expand to several tokens.
    for argument in arguments:
        if assignment := _ASSIGNMENT_PATTERN.fullmatch(argument):
            tokens = overrides[assignment[1]] = [assignment[2]]
        elif argument.startswith("--"):
            tokens = overrides[argument[2:]] = []
        elif tokens is not None:
            tokens.append(argument)
        else:
            raise ConfigError(f"{argument!r} is neither key=value nor --key value")
    return overrides


def apply_override(
    config_type: Any, table: dict[str, Any], key: str, tokens: list[str]
) -> None:
    """Set `key`, such as `seed`, `cases.0.k` or `cases[0].k`, in the TOML `table`."""
    segments = key.replace("-", "_").replace("[", ".").replace("]", "").split(".")
    container: Any = table
    value_type = config_type
    for depth, segment in enumerate(segments):
        parent = ".".join(segments[:depth])
        index: str | int = segment
        if dataclasses.is_dataclass(value_type) and isinstance(container, dict):
            value_type = _get_field_type(value_type, segment, parent and f"{parent}.")
            container.setdefault(segment, [] if get_origin(value_type) is list else {})
        elif get_origin(value_type) is list and isinstance(container, list):
            if not segment.isdecimal() or int(segment) >= len(container):
                raise ConfigError(
                    f"there is no '{key}': '{parent}' has {len(container)} items, "
                    "indexed from 0"
                )
            value_type, index = get_args(value_type)[0], int(segment)
        else:
            raise ConfigError(f"there is no '{key}': '{parent}' is not a table or a list")
        if depth == len(segments) - 1:
            container[index] = parse_override_value(value_type, tokens, key)
        container = container[index]


def parse_override_value(value_type: Any, tokens: list[str], key: str) -> Any:
    """Parse `tokens` as the TOML value of a key of type `value_type`.

    Text that is not of that type is returned unchanged, for `convert_value` to reject.
    """
    value_type = _strip_optional(value_type)
    if get_origin(value_type) is Annotated:
        value_type = get_args(value_type)[0]
    if not tokens:
        raise ConfigError(f"'{key}' needs a value")
    if get_origin(value_type) is list:
        return _parse_list(get_args(value_type)[0], tokens, key)
    if len(tokens) > 1:
        raise ConfigError(f"'{key}' takes one value, not {tokens}")
    [text] = tokens
    if value_type in (int, float):
        with contextlib.suppress(ValueError):
            return value_type(text)
    parsed = _parse_toml_value(text.lower() if value_type is bool else text)
    uses_toml_syntax = value_type is bool or dataclasses.is_dataclass(value_type)
    return parsed if uses_toml_syntax or isinstance(parsed, str) else text


def _parse_list(item_type: Any, tokens: list[str], key: str) -> list[Any]:
    if len(tokens) == 1 and not tokens[0].startswith("{"):
        if isinstance(parsed := _parse_toml_value(tokens[0]), list):
            return parsed
        items = tokens[0].removeprefix("[").removesuffix("]").split(",")
        tokens = [item.strip() for item in items if item.strip()]
    return [parse_override_value(item_type, [token], key) for token in tokens]


def _parse_toml_value(text: str) -> Any:
    """Return `text` unchanged if it is not valid TOML."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
