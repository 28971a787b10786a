"""absl flags from the fields of a dataclass, and back."""

import ast
import dataclasses
import re
import sys
from pathlib import Path
from typing import Any, get_args

from absl import flags

from keras_fractal.errors import UsageError, hint


class _Numbers(flags.ArgumentParser):
    def parse(self, argument: str) -> Any:
        if not re.fullmatch(r"[-+\d.eE,()\[\] ]+", argument):
            raise ValueError("expected numbers with commas between them")
        try:
            return ast.literal_eval(argument.strip())
        except SyntaxError as error:
            raise ValueError("expected numbers with commas between them") from error


class _Switch(flags.BooleanParser):
    def parse(self, argument: Any) -> Any:
        words = {"on": True, "yes": True, "off": False, "no": False, "auto": None}
        return words[argument.lower()] if argument.lower() in words else super().parse(argument)


# The first of these types that a field allows decides how its flag is read.
PARSERS = {
    bool: _Switch(),
    tuple[Any, ...]: _Numbers(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}


def define(kind: type) -> flags.FlagValues:
    """A flag for each setting of `kind`."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for field in (field for field in dataclasses.fields(kind) if "help" in field.metadata):
        types = (field.type, *get_args(field.type))
        parser: Any = next(parser for candidate, parser in PARSERS.items() if candidate in types)
        text = field.metadata["help"]
        if "choices" in field.metadata:
            text += f" One of {', '.join(field.metadata['choices'])}."
        if field.default:
            text += f" Default: {field.default}."
        if field.metadata.get("repeat"):
            flag: Any = flags.MultiFlag(parser, flags.ArgumentSerializer(), field.name, None, text)
            flag.help = f"{text} It may be repeated."  # absl's own ending follows the full stop with a semicolon.
        else:
            flag = flags.Flag(parser, None, field.name, None, text, boolean=bool in types)
        flags.DEFINE_flag(flag, values, module_name=sys.argv[0])
    return values


def describe(kind: type) -> str:
    """The help for the flags of `kind`."""
    _, _, *lines = define(kind).main_module_help().splitlines()
    return "\n".join([*lines, "  --flagfile: A file with a flag on each line. Later flags override earlier ones."])


def parse[Flags](kind: type[Flags], arguments: list[str]) -> Flags:
    """Makes a `kind` from arguments. Those that are not flags go to its field `inputs`, if it has one."""
    values = define(kind)
    try:
        rest = values(["", *_prepare(kind, arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        close = hint(f"--{error.flagname}", [f"--{name}" for name in values])
        raise UsageError(f"Unknown flag --{error.flagname}.{close or ' See --help.'}") from error
    except flags.Error as error:
        raise UsageError(str(error).removeprefix("ERROR:: ")) from error
    except UnicodeDecodeError as error:
        raise UsageError("A flag file is not UTF-8 text. Save it as UTF-8.") from error
    given = {name: value for name, value in values.flag_values_dict().items() if value is not None}
    if isinstance(given.get("data"), list) and len(given["data"]) == 1:
        given["data"] = given["data"][0]
    if rest and not hasattr(kind, "inputs"):
        raise UsageError(f"Unexpected argument {rest[0]!r}. Write a flag as --name=value, with no spaces in a list.")
    return kind(**given, **({"inputs": rest} if rest else {}))


def _prepare(kind: Any, arguments: list[str]) -> list[str]:
    """Reads the flag files, and gives a flag that may stand bare its value."""
    bare = {f"--{field.name}": field.metadata["bare"] for field in dataclasses.fields(kind) if "bare" in field.metadata}
    anew = {f"--{field.name}" for field in dataclasses.fields(kind) if field.metadata.get("repeat") == "anew"}
    replaced = anew & {argument.partition("=")[0] for argument in arguments}
    prepared = _read_files(arguments, replaced)
    for i, following in enumerate([*prepared[1:], "--"][: len(prepared)]):
        if prepared[i] in bare and following.startswith("--"):
            prepared[i] += f"={bare[prepared[i]]}"
    return prepared


def _read_files(arguments: list[str], replaced: set[str], inside: tuple[Path, ...] = ()) -> list[str]:
    """Puts each flag file's flags in its place, but for those that the command line has `replaced`."""
    found: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        flag, has_value, value = argument.partition("=")
        if flag == "--" and not inside:
            return [*found, flag, *rest]
        if flag in ("--flagfile", "-flagfile"):
            name = value if has_value else next(rest, "")
            if not name:
                raise UsageError("--flagfile needs the name of a file.")
            if (path := Path(name).expanduser().resolve()) in inside:
                raise UsageError(f"The flag file {name} includes itself.")
            lines = path.read_text("utf-8-sig").split("\n")
            found += _read_files([flag for line in lines for flag in _from_line(line)], replaced, (*inside, path))
        elif not (inside and flag in replaced):
            found.append(argument)
    return found


def _from_line(line: str) -> list[str]:
    """absl would take a flag file's line literally, but people write it as for a shell."""
    line = line.strip()
    if not line or line.startswith(("#", "//")):
        return []
    flag, *rest = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
    value = "".join(rest)
    if quoted := re.fullmatch(r"""(["'])(.*?)\1\s*(#.*|\\)?""", value):
        return [f"{flag}={quoted[2]}"]
    value = re.sub(r"(^|\s+)(#.*|\\)$", "", value)
    if re.search(r"(^|\s)--\w", value):
        raise UsageError(f"A flag file has several flags on the line {line!r}. Put each on its own line.")
    return [f"{flag}={value}" if value or line.endswith("=") else flag]
