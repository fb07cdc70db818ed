"""The flags of `train_graph.py`. Each annotated field of a dataclass of settings is one."""

import argparse
import typing
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from noesis_tools.console import InputError, Parser, as_input_error

Flags = dict[str, Any]
T = TypeVar("T")
TASK_DEPENDENT = "width", "budgets", "max_thoughts", "max_answer"  # see train_graph.choose_sizes


def parse_flags(
    argv: list[str] | None, description: str, settings_types: list[type], text_defaults: Flags
) -> Flags:
    """Only the flags that were given."""
    parser = Parser(description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, help="directory for model.pt, metrics.json and curves.png")
    add("--quick", action="store_true", help="smaller graphs and fewer iterations")
    add("--data", type=Path, help="train on this file, in Coconut's format, instead of graphs")
    add("--valid", type=Path, help="validation items (default: a twentieth of --data)")
    add("--from", type=Path, metavar="MODEL", help="start from this checkpoint's weights")
    add("--reward", type=Path, help="a Python file that defines reward(question, answer, expected)")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], help="auto: CUDA if present, else CPU")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in --out")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    for settings_type in settings_types:
        group = parser.add_argument_group(settings_type.__name__, settings_type.__doc__)
        for name, hint in typing.get_type_hints(settings_type, include_extras=True).items():
            if typing.get_origin(hint) is not typing.Annotated:
                continue
            default = getattr(settings_type, name)
            options: dict[str, Any] = {"type": type(default)}
            if isinstance(default, bool):
                options = {"action": argparse.BooleanOptionalAction}
            elif isinstance(default, tuple):
                options = {"type": int, "nargs": "+"}
            shown = "depends on the task" if name in TASK_DEPENDENT else str(default)
            if name in text_defaults:
                shown += f"; on text: {text_defaults[name]}"
            text = f"{hint.__metadata__[0]} (default: {shown})"
            group.add_argument("--" + name.replace("_", "-"), help=text, **options)
    flags = vars(parser.parse_args(argv))
    return {name: tuple(v) if isinstance(v, list) else v for name, v in flags.items()}


def check_keys(actual: typing.Iterable[str], expected: typing.Iterable[str], owner: str) -> None:
    if different := set(actual) ^ set(expected):
        listed = ", ".join(sorted(map(str, different))[:5])
        raise InputError(f"{owner} has missing or unknown keys: {listed}")


def build_settings(settings_type: type[T], values: Flags, exact: bool = False) -> T:
    """A dataclass from the `values` that are its fields. With `exact`, all must be."""
    names = [field.name for field in fields(settings_type)]  # type: ignore[arg-type]
    if exact:
        check_keys(values, names, f"the saved {settings_type.__name__}")
    with as_input_error(ValueError):
        return settings_type(**{name: values[name] for name in names if name in values})
