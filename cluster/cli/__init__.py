"""The `latefleet` command. Each command imports what is slow to load only when it runs."""

import io
import sys

import typer

from cluster.cli.build import build
from cluster.cli.changes import compact, delete, upsert
from cluster.cli.create import create
from cluster.cli.eval import evaluate
from cluster.cli.import_plaid import import_plaid
from cluster.cli.jobs import jobs
from cluster.cli.messages import naming_flags
from cluster.cli.plan import plan
from cluster.cli.rerank import rerank
from cluster.cli.scale import scale
from cluster.cli.search import search
from cluster.cli.serve import serve
from cluster.cli.services import find, stop
from cluster.cli.status import status
from cluster.cli.switch import switch
from cluster.cli.terminal import print_note
from cluster.cli.train import train
from cluster.cli.tune import tune
from cluster.cli.verify import verify
from cluster.cli.why import why
from latefleet.errors import LatefleetError

app = typer.Typer(
    help="Build, serve and search late-interaction (ColBERTv2, PLAID) indexes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MAKING = (build, create, import_plaid, train, plan)
_CHANGING = (upsert, delete, compact, switch, verify)
_SERVING = (serve, search, rerank, status, scale, find, stop)
for command in (*_MAKING, *_CHANGING, *_SERVING, tune, why):
    app.command()(naming_flags(command))
app.command("eval")(naming_flags(evaluate))
app.add_typer(jobs, name="jobs")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a hit may not fit the terminal's character set
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except LatefleetError as error:
        print_note(f"error: {error}")
        sys.exit(2)
