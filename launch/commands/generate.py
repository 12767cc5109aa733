"""Builds a command from Python signatures and docstrings, so that each option is declared once.

To add an option, add a keyword to the public function and describe it under `Args:` in the docstring. The annotation
gives the option's type, and the description gives its help. Two conventions apply to a description:

- "As for `train`." takes the help from the parameter of the same name in `longtail.train`.
- A sentence that begins with "In Python," is left out of the help.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature, getdoc, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Context, Option

import longtail
from longtail.launch.options import check_options, flags, union_members

Function = Callable[..., Any]
COMMON_HELP = {"as_json": "Print JSON only."}


@dataclass(frozen=True)
class Call:
    """A function with the values that the command line gave for its parameters, including the defaults."""

    function: Function
    values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __call__(self, **extra: Any) -> Any:
        keywords, positional = self.values | extra, []
        for name, parameter in signature(self.function).parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positional += keywords.pop(name)
            elif parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and name in keywords:
                positional.append(keywords.pop(name))
            else:
                break
        return self.function(*positional, **keywords)


def command(
    *functions: Function, arguments: Mapping[str, str] | None = None, without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Decorate a handler to make it a Typer command that has the options of `functions`.

    The handler's positional parameters receive one `Call` for each function. Its keyword-only parameters are further
    options, and replace a function's parameter of the same name. The handler's docstring describes the command; if it
    has none, the first function's docstring does.

    Args:
        functions: Functions or classes whose parameters become options.
        arguments: The parameters that are positional arguments instead of options, each with its name in the usage
            line. A name in square brackets is optional.
        without: The parameters that the command does not offer.
    """

    def decorate(handler: Function) -> Function:
        own = {name: each for name, each in _parameters(handler).items() if each.kind is Parameter.KEYWORD_ONLY}
        offered: dict[str, Parameter] = {}
        helps = dict(COMMON_HELP)
        for function in functions:
            offered |= {name: each for name, each in _parameters(function).items() if name not in without}
            helps |= option_helps(function)
        offered |= own
        helps |= option_helps(handler)

        def run(**values: Any) -> None:
            # Typer passes None for an omitted list, but the functions expect an empty list.
            values |= {name: values[name] or [] for name, each in offered.items() if _is_list(each)}
            own_values = {name: values.pop(name) for name in own}
            check_options(handler, own_values)
            handler(*(_bound(function, values) for function in functions), **own_values)

        metavars = arguments or {}
        parameters = [_for_typer(each, helps.get(name), metavars.get(name)) for name, each in offered.items()]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {}  # Otherwise Typer would use these instead of the annotations in `__signature__`.
        run.__name__ = handler.__name__
        run.__doc__ = _help_text((getdoc(handler) or getdoc(functions[0]) or "").partition("\nArgs:")[0])
        return run

    return decorate


def option_helps(function: Function) -> dict[str, str]:
    """Return the help for each parameter that the `Args:` section of a docstring describes."""
    section = (getdoc(function) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    helps = {}
    for names, description in re.findall(r"^ {4}([\w, ]+): (.*(?:\n {8}.*)*)", section, re.MULTILINE):
        text = _help_text(" ".join(description.split()))
        reference = re.fullmatch(r"As for `(\w+)`\.", text)
        for name in names.split(", "):
            helps[name] = option_helps(getattr(longtail, reference[1]))[name] if reference else text
    return helps


def _help_text(description: str) -> str:
    return re.sub(r"\s*In Python,.*?\.(?=\s|$)", "", description, flags=re.DOTALL).strip()


def _parameters(function: Function) -> dict[str, Parameter]:
    parameters = signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind is not Parameter.VAR_KEYWORD}


def _is_list(parameter: Parameter) -> bool:
    members = union_members(parameter.annotation)
    is_sequence = any(get_origin(member) in (Iterable, Sequence) for member in members)
    return is_sequence or parameter.kind is Parameter.VAR_POSITIONAL


def _bound(function: Function, values: Mapping[str, Any]) -> Call:
    own = {name: values[name] for name in _parameters(function) if name in values}
    check_options(function, own)
    return Call(function, own)


def _for_typer(parameter: Parameter, help_text: str | None, metavar: str | None) -> Parameter:
    """Convert a parameter to the form that Typer needs. It becomes a positional argument if it has a `metavar`."""
    if parameter.annotation is Context:
        return parameter
    members = list(union_members(parameter.annotation))
    is_list = _is_list(parameter)
    kind, default = list[str] if is_list else _value_type(members), parameter.default
    settings: dict[str, Any] = {"help": help_text, "show_default": not is_list}
    if metavar:
        declaration = Argument(metavar=metavar.strip("[]."), **settings)
        if metavar.startswith("["):
            default = None
    else:
        names = flags(parameter.name)
        if default is True:
            names = [f"{names[0]}/--no-{names[0].removeprefix('--')}"]
        if os.PathLike[str] in members:
            settings["metavar"] = "PATH"
        elif is_list:
            settings["metavar"] = "TEXT"
        declaration = Option(*names, **settings)
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declaration])


def _value_type(members: list[Any]) -> Any:
    """Choose which of a union's types to parse a value as. `str` wins, so that a URL is never turned into a `Path`."""
    if str in members:
        return str
    for member in members:
        kind = get_args(member)[0] if get_origin(member) is Annotated else member
        if kind in (bool, int, float, Path) or get_origin(kind) is Literal:
            return kind
    return str
