"""The `latefleet` command. Each command imports what is slow to load only when it runs."""

import io
import sys

import typer

from cluster.cli.documents.export import export
from cluster.cli.documents.scan import count, scan
from cluster.cli.indexing.build import build
from cluster.cli.indexing.create import create
from cluster.cli.indexing.erase import erase
from cluster.cli.indexing.import_plaid import import_plaid
from cluster.cli.indexing.jobs import jobs
from cluster.cli.indexing.snapshot import snapshot
from cluster.cli.indexing.switch import switch
from cluster.cli.indexing.train import train
from cluster.cli.indexing.verify import verify
from cluster.cli.indexing.writes import compact, delete, update, upsert
from cluster.cli.messages import naming_flags
from cluster.cli.searching.eval import evaluate
from cluster.cli.searching.rerank import rerank
from cluster.cli.searching.search import search
from cluster.cli.searching.tune import tune
from cluster.cli.searching.why import why
from cluster.cli.serving.plan import plan
from cluster.cli.serving.serve import serve
from cluster.cli.serving.services import find, stop
from cluster.cli.serving.status import scale, status
from cluster.cli.terminal import print_note
from latefleet.api.errors import LatefleetError

app = typer.Typer(
    help="Build, serve and search late-interaction (ColBERTv2, PLAID) indexes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MAKING = (build, create, import_plaid, train, plan)
_CHANGING = (upsert, update, delete, compact, erase, snapshot, switch, verify)
_SERVING = (serve, search, rerank, status, scale, find, stop)
for command in (*_MAKING, *_CHANGING, count, scan, export, *_SERVING, tune, why):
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
