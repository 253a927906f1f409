"""Flags made from a Pydantic model's fields, so that a new setting or option needs no line here."""

import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from tilemul._contract.file_options import FileOptions

_SHORT_NAMES = {"http_port": "port"}
_METAVARS: dict[Any, str] = {int: "N", float: "X", ByteSize: "SIZE", Path: "DIR"}


def flag_name(field_name: str) -> str:
    return "--" + _SHORT_NAMES.get(field_name, field_name).replace("_", "-")


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types or literal values that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (Union, types.UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    elif annotation is not type(None):
        yield annotation


def _default_text(field: FieldInfo) -> str | None:
    default = field.get_default(call_default_factory=True, validated_data={})
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    return None if default is None or isinstance(default, bool) else str(default)


def _flag(name: str, field: FieldInfo, metavar: str | None) -> click.Option:
    allowed = list(_alternatives(field.annotation))
    default = _default_text(field)
    text = f"{field.description} [default: {default}]" if default else field.description
    flag = flag_name(name)
    if allowed == [bool]:
        return click.Option([f"{flag}/--no-{flag[2:]}", name], default=None, help=text)
    if field.json_schema_extra == {"repeats": True}:
        return click.Option(
            [flag, name],
            metavar=metavar,
            help=text,
            multiple=True,
            callback=lambda _, __, each: ",".join(each) or None,
        )
    if all(isinstance(choice, str) for choice in allowed):
        metavar = "|".join(allowed)
    long_form = "--" + name.replace("_", "-")
    spellings = dict.fromkeys([flag, long_form])
    return click.Option([*spellings, name], metavar=metavar or _METAVARS.get(allowed[0], "TEXT"), help=text)


def flags_of(model: type[BaseModel], metavars: Mapping[str, str]) -> list[click.Parameter]:
    """Makes a flag for each field. Its value stays text, or None: the model checks and completes it."""
    return [_flag(name, field, metavars.get(name)) for name, field in model.model_fields.items()]


def file_flags() -> list[click.Parameter]:
    """The flags that say how to read a command's files."""
    return flags_of(FileOptions, {"tensor": "NAME", "delimiter": "CHARACTER"})
