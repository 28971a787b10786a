"""absl flags from the fields of a dataclass, and back."""

import ast
import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from absl import flags

from keras_fractal.errors import UsageError, hint

Flags = TypeVar("Flags")
SWITCHES = (
    {"auto": None} | dict.fromkeys(("true", "1", "on", "yes"), True) | dict.fromkeys(("false", "0", "off", "no"), False)
)


class _Parser(flags.ArgumentParser):
    def __init__(self, convert: Callable[[str], Any], expected: str) -> None:
        self.convert, self.expected = convert, expected

    def parse(self, argument: Any) -> Any:
        try:
            return self.convert(argument) if isinstance(argument, str) else argument
        except (ValueError, SyntaxError, KeyError, TypeError) as error:
            raise ValueError(f"expected {self.expected}") from error


def _numbers(text: str) -> Any:
    if not re.fullmatch(r"[-+\d.eE,()\[\] ]+", text):
        raise ValueError(text)
    return ast.literal_eval(text.strip())


PARSERS = {
    bool: _Parser(lambda text: SWITCHES[text.lower()], "true or false"),
    tuple[Any, ...]: _Parser(_numbers, "numbers with commas between them"),
    int: _Parser(int, "an integer"),
    float: _Parser(float, "a number, with a point for decimals"),
    str: _Parser(str, "text"),
}


def parse(kind: type[Flags], arguments: list[str]) -> Flags:
    """Makes a `kind` from arguments. Those that are not flags go to its field `paths`, if it has one."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for field in _fields(kind):
        types = get_args(field.type) or (field.type,)
        parser = next(parser for candidate, parser in PARSERS.items() if candidate in types)
        if field.metadata.get("repeat"):
            flags.DEFINE_multi(parser, flags.ArgumentSerializer(), field.name, None, "", values)
        else:
            flags.DEFINE_flag(flags.Flag(parser, None, field.name, None, "", boolean=bool in types), values)
        if "bare" in field.metadata:
            flag, following = f"--{field.name}", [*arguments[1:], "--"]
            bare = [a == flag and b.startswith("--") for a, b in zip(arguments, following, strict=False)]
            arguments = [f"{flag}={field.metadata['bare']}" if b else a for a, b in zip(arguments, bare, strict=True)]
    try:
        rest = values(["", *_expand(arguments, ())])[1:]
    except flags.UnrecognizedFlagError as error:
        names = [f"--{name}" for name in values]
        raise UsageError(
            f"Unknown flag --{error.flagname}.{hint(f'--{error.flagname}', names) or ' See --help.'}"
        ) from error
    except flags.Error as error:
        raise UsageError(str(error)) from error
    given = {name: value for name, value in values.flag_values_dict().items() if value is not None}
    if rest and not hasattr(kind, "paths"):
        raise UsageError(f"Unexpected argument {rest[0]!r}. Write a flag as --name=value, with no spaces in a list.")
    return kind(**given, **({"paths": rest} if rest else {}))


def describe(kind: type) -> str:
    """The help for the flags of `kind`."""
    lines = []
    for field in _fields(kind):
        choices = field.metadata.get("choices")
        text = field.metadata["help"] + (f" One of {', '.join(choices)}." if choices else "")
        text += "" if field.default in (None, False, ()) else f" Default: {field.default}."
        lines.append(
            textwrap.fill(text, 110, initial_indent=f"  --{field.name} ".ljust(24), subsequent_indent=" " * 24)
        )
    return "\n".join(
        [*lines, "  --flagfile".ljust(24) + "A file with a flag on each line. Later flags override earlier ones."]
    )


def _fields(kind: type) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if "help" in field.metadata]


def _expand(arguments: list[str], inside: tuple[Path, ...]) -> Iterator[str]:
    """Replaces each --flagfile by its lines. Unlike absl, it takes them as an editor or a shell has them."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, _, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value or next(remaining, "")).expanduser().resolve()
        if path in inside:
            raise UsageError(f"The flag file {path} includes itself.")
        try:
            lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        except UnicodeDecodeError as error:
            raise UsageError(f"The flag file {path} is not UTF-8 text. Save it as UTF-8.") from error
        yield from _expand(
            [_flag(line) for line in lines if line and not line.startswith(("#", "//"))], (*inside, path)
        )


def _flag(line: str) -> str:
    match = re.fullmatch(r"""(--?\w+)(?:\s*=\s*|\s+)(["']?)(.*?)\2(?:\s+#.*|\s+\\)?""", line)
    return f"{match[1]}={match[3]}" if match and not match[3].startswith("#") else re.sub(r"\s+(#.*|\\)$", "", line)
