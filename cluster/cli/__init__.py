"""The `latefleet` command. Each command imports what is slow to load only when it runs."""

import io
import sys
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from cluster.cli.messages import naming_flags
from cluster.cli.terminal import print_note
from latefleet.api.errors import LatefleetError

_COMMANDS = {  # in the order of the help
    "build": "indexing.build:build",
    "create": "indexing.create:create",
    "import-plaid": "indexing.import_plaid:import_plaid",
    "train": "indexing.train:train",
    "plan": "serving.plan:plan",
    "upsert": "indexing.writes:upsert",
    "update": "indexing.writes:update",
    "delete": "indexing.writes:delete",
    "compact": "indexing.writes:compact",
    "erase": "indexing.erase:erase",
    "snapshot": "indexing.snapshot:snapshot",
    "switch": "indexing.switch:switch",
    "verify": "indexing.verify:verify",
    "count": "documents.scan:count",
    "scan": "documents.scan:scan",
    "export": "documents.export:export",
    "serve": "serving.serve:serve",
    "search": "searching.search:search",
    "rerank": "searching.rerank:rerank",
    "status": "serving.status:status",
    "scale": "serving.status:scale",
    "find": "serving.services:find",
    "stop": "serving.services:stop",
    "tune": "searching.tune:tune",
    "why": "searching.why:why",
    "eval": "searching.eval:evaluate",
    "jobs": "indexing.jobs:jobs",
}


class _Commands(Mapping[str, Any]):
    """Loads a command when it is asked for. Loading them all takes longer than a search."""

    def __getitem__(self, name: str) -> Any:
        found = resolve_name(f"{__name__}.{_COMMANDS[name]}")
        own = typer.Typer(add_completion=False, rich_markup_mode=None)
        if isinstance(found, typer.Typer):
            own.add_typer(found, name=name)
            return get_command(own).commands[name]  # type: ignore[attr-defined]
        own.command(name)(naming_flags(found))
        return get_command(own)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Commands()
        super().__init__(**settings)


app = typer.Typer(
    cls=_Group,
    callback=lambda: None,  # makes it a group, although no command is registered
    help="Build, serve and search late-interaction (ColBERTv2, PLAID) indexes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a hit may not fit the terminal's character set
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except LatefleetError as error:
        print_note(f"error: {error}")
        sys.exit(2)
