"""A Typer application that reports a user's mistake as one message and an exit status, without a traceback."""

import io
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from longtail.common.errors import UserError
from longtail.common.terminal import explain, say
from longtail.common.urls import without_secrets


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Allow command names of two words, such as `submit shard`."""
        name = " ".join(args[:2])
        return super().resolve_command(ctx, [name, *args[2:]] if name in self.commands else args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands under their headings, each with its whole first sentence."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            sections.setdefault(heading, []).append((name, command.get_short_help_str(limit=sys.maxsize)))
        width = max(map(len, self.commands))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in rows])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Typer's usage errors quote the argument, which may be a URL with a password.
            if hasattr(error, "format_message"):
                error.message = without_secrets(error.message)  # type: ignore[attr-defined]
            raise


def new_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        cls=_Commands, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings
    )


def run_app(app: typer.Typer) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that is not UTF-8 cannot show every character.
    try:
        app()
    except (UserError, OSError) as error:
        say(f"error: {explain(error)}")
        sys.exit(1)
