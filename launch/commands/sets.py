"""The `shard` and `inspect` commands."""

import re
from collections.abc import Callable
from inspect import Parameter, Signature, getdoc, signature
from typing import Annotated, Any, get_args

from typer import Argument, Option

from longtail import sets
from longtail.common.errors import UserError
from longtail.common.terminal import say, show_json
from longtail.launch.commands.options import AsJson


def shard(sources: list[str], **options: Any) -> None:
    """Turn labelled images into a shard set. The same command continues an unfinished one."""
    from longtail.data_prep.dataset.summary import show_summary

    if (made := sets.shard(*sources, **options)) is not None:
        show_summary(made.manifest)


def _command_signature(function: Callable[..., Any]) -> Signature:
    """`function`'s parameters as Typer reads them, each with its entry in the docstring's Args as help."""
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", getdoc(function) or "", re.MULTILINE)
    helps = {name: " ".join(text.split()) for name, text in entries}
    parameters = []
    for name, parameter in signature(function).parameters.items():
        kind, help_text = parameter.annotation, helps.get(name)
        annotation: Any
        if parameter.kind is Parameter.VAR_POSITIONAL:
            annotation = Annotated[list[str], Argument(metavar="SOURCE...", help=help_text)]
        else:
            option = Option(f"--{name.replace('_', '-')}", help=help_text)
            annotation = Annotated[str if str in get_args(kind) else kind, option]
        parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=annotation))
    return Signature(parameters)


shard.__signature__ = _command_signature(sets.shard)  # type: ignore[attr-defined]
shard.__annotations__ = {}  # Typer would prefer these to the signature's


def inspect(
    shard_set: Annotated[str, Argument(metavar="SET")],
    verify: Annotated[bool, Option("--verify", help="Read every file and compare its checksum.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a shard set's classes, imbalance and rejected images."""
    from longtail.data_prep.dataset.summary import show_summary, summarise
    from longtail.data_prep.storage.staging import fetch_manifest, open_set

    if verify:
        if files := open_set(shard_set).damaged_files():
            raise UserError("Damaged or missing:\n" + "\n".join(f"  {file}" for file in files))
        say("Every file matches its checksum.")
    manifest = fetch_manifest(shard_set)
    if as_json:
        show_json(summarise(manifest))
    else:
        show_summary(manifest)


COMMANDS = {"shard": shard, "inspect": inspect}
