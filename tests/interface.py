"""Lists what programs can be written against. `python tests/interface.py` prints it, a fact a line."""

import inspect
import json
import urllib.request

import click

import tilemul
from tilemul_service._cli import _tilemul

_OPERATORS = ("__init__", "__matmul__", "__rmatmul__", "__enter__", "__aenter__")


def _callable(name, function):
    yield f"{name}(){' async' * inspect.iscoroutinefunction(function)}"
    for position, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
        yield f"{name}({key}) {place} {'required' if parameter.default is parameter.empty else 'optional'}"


def python_names():
    for name in tilemul.__all__:
        public = getattr(tilemul, name)
        if not inspect.isclass(public):
            yield from _callable(name, public)
            continue
        yield from (
            f"{name} is a {base.__name__}"
            for base in public.__mro__
            if base.__name__ in (*tilemul.__all__, "ValueError", "ConnectionError", "TimeoutError")
        )
        yield from (f"{name}.{field}" for field in getattr(public, "model_fields", ()))
        if issubclass(public, Exception):
            yield f"{name} {public.status} {public.type}"
        elif not hasattr(public, "model_fields"):
            # Handles come from a client, so their constructors are private.
            wanted = _OPERATORS if name.endswith("Client") else _OPERATORS[1:]
            for key, member in inspect.getmembers(public):
                if not key.startswith("_") or key in wanted:
                    yield from _callable(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


def flags():
    context = click.Context(_tilemul)
    for command in _tilemul.list_commands(context):
        for parameter in _tilemul.get_command(context, command).params:
            yield from (f"tilemul {command} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts])


def routes(url):
    with urllib.request.urlopen(f"{url}/openapi.json") as reply:
        document = json.load(reply)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {each['name']}" for each in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"schema {name}.{member}" for member in schema.get("properties", ()))


def facts(url):
    return {*python_names(), *flags(), *routes(url)}


if __name__ == "__main__":
    with tilemul.local() as tm:
        print("\n".join(sorted(facts(tm.url))))
