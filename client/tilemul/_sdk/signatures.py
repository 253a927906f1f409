"""Shows a product's options in `inspect.signature` and `help()`. Calls still take them as `**options`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tilemul._contract.file_options import FileOptions
from tilemul._contract.options import Options

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_options(function: _Function) -> _Function:
    """Lists the options in the function's signature and docstring, without wrapping it."""
    signature = inspect.signature(function)
    *own, others = signature.parameters.values()
    taken = {"top_k" if each.name == "k" else each.name for each in own}
    fields = {
        x: field for x, field in (Options.model_fields | FileOptions.model_fields).items() if x not in taken
    }
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [inspect.Parameter(name, keyword, default=field.default) for name, field in fields.items()]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *options, others])
    lines = [f"    {name}: {field.description}" for name, field in fields.items()]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines]).lstrip()
    return function
