"""How to read a matrix file, with the same names in the SDK, query strings and the CLI."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tilemul._contract.errors import InvalidRequestError

_MOST_NAMES_LISTED = 200
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}


def _true_or_false(value: Any) -> bool:
    """Parses a switch. It refuses numbers: to a user of pandas, 0 means the first line, and not false."""
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"give true or false, not {repr(value)[:40]}")
    return str(value).lower() == "true"


def _delimiter(text: str) -> str:
    character = _DELIMITER_NAMES.get(text, text)
    if len(character) != 1 or character not in ",;|\t :~^&!@/\\":
        raise ValueError(f"give tab, space or one of , ; | : ~ ^ & ! @ / \\, not {text[:40]!r}")
    return character


_Switch = Annotated[bool, BeforeValidator(_true_or_false)]


class FileOptions(BaseModel):
    """What a file's content may leave open. Each format heeds only the options that concern it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tensor: str | None = Field(None, description="Which array of a file, or which Parquet column.")
    header: _Switch | None = Field(None, description="Whether a table has a line of column names.")
    index_column: _Switch | None = Field(None, description="Whether a table's first column labels its rows.")
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = Field(
        None, description="What separates a table's cells: a character, `tab` or `space`."
    )
    decimal: Literal[".", ","] | None = Field(None, description="A table's decimal mark.")
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = Field(
        None, description="How a GPTQ layer stores its zero points: less one, or in `gptq_v2` as they are."
    )

    def given(self) -> dict[str, Any]:
        """The options that are set, which are all that need to travel."""
        return {name: value for name in FILE_OPTIONS if (value := getattr(self, name)) is not None}

    def pick(self, names: Sequence[str]) -> str:
        """The wanted one among a file's names."""
        if self.tensor is None and len(names) == 1:
            return names[0]
        if self.tensor is not None and self.tensor in names:
            return self.tensor
        if not names:
            raise InvalidRequestError("the file holds no arrays")
        listed = ", ".join(repr(name[:200]) for name in names[:_MOST_NAMES_LISTED])
        if len(names) > _MOST_NAMES_LISTED:
            listed += f" and {len(names) - _MOST_NAMES_LISTED:,} more"
        if self.tensor is None:
            raise InvalidRequestError(f"the file holds {len(names)} arrays; pick one with `tensor`: {listed}")
        close = difflib.get_close_matches(self.tensor[:200], [name[:200] for name in names[:2000]], n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InvalidRequestError(f"the file has no tensor {self.tensor[:200]!r}{hint}; it holds {listed}")


FILE_OPTIONS = tuple(FileOptions.model_fields)
BY_CONTENT = FileOptions.model_validate({})
"""No option is given, so the file's content decides everything."""


def split_file_options(given: Mapping[str, Any]) -> tuple[FileOptions, dict[str, Any]]:
    """The file options among these keywords, and the other keywords."""
    others = {name: value for name, value in given.items() if name not in FILE_OPTIONS}
    if len(others) == len(given):
        return BY_CONTENT, others
    return parse_file_options(**{name: given.get(name) for name in FILE_OPTIONS}), others


def parse_file_options(**given: Any) -> FileOptions:
    """Checks file options from keywords, where None means not given. The error names the first bad one."""
    try:
        return FileOptions(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"option {first['loc'][0]!r}: {reason}") from None


def expect_no_file_options(options: FileOptions) -> None:
    """Refuses any file option, for a call in which no operand is a file."""
    if options is not BY_CONTENT and (given := options.given()):
        raise InvalidRequestError(f"{min(given)}= says how to read a file, and no operand is a file")
