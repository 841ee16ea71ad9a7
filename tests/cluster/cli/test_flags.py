"""A message names only flags that the command which shows it has.

The source is followed from each command, by name, to the functions, classes and constants that it
can reach. Advice about another command names it, as in `latefleet build --overwrite`.
"""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

from cluster.cli import app
from cluster.cli.messages import in_flags

ROOT = Path(__file__).parents[3]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")

KEYWORD = re.compile(r"\b(?:set|pass|give|use) [a-z]+_[a-z_]+|\b[a-z_]+=(?:True|False|None)")
READERS = ["count", "export", "scan"]  # which encode and write nothing
IN_PROCESS = ["eval", "rerank", "search", "train", "tune", "why", *READERS]
RETRAINERS = [*IN_PROCESS, "compact", "delete", "serve", "update", "upsert"]
# Definitions that these commands name, but whose advice they cannot come to show.
PASSED_OVER = {
    "cluster.build.driver.build_index": ["train"],  # which says that `build` is speaking
    # These give it no model.
    "cluster.cli.target.open_cluster": ["delete", "scale", "status", "update", *READERS],
    # These speak of building again.
    "coordinator.search.encoding.QueryEncoding": ["train", *READERS],
    "latefleet.index.updates.ingest.with_vectors": ["delete", "train", "update", *READERS],
    "latefleet.index.building.create_index": ["create"],  # after its own check for an index
    "shard_worker.cuda.memory.plan_memory": IN_PROCESS,  # which search on the CPU
    # These commands name no column's type, and read no vectors.
    "latefleet.corpus.column_types.ColumnType": ["import-plaid", "train"],
    "latefleet.corpus.documents._unit_vectors": ["import-plaid", "train"],
    "cluster.build.scan.reading._fault": ["train"],
    # A new codebook keeps the model, and starts from the newest generation.
    "latefleet.index.updates.swap._replayed": RETRAINERS,
    "latefleet.index.updates.carry_over.check_journal": RETRAINERS,
}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands(get_command(app)))
FLAGS = {
    name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    for name, command in COMMANDS.items()
}
QUOTED = re.compile(rf"`(?:latefleet )?({'|'.join(COMMANDS)})\b([^`]*)`")


@cache
def names_in(module):
    """Each name's definitions, and for an imported one the module and name that it stands for."""
    path = ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    tree = ast.parse(path.read_text(encoding="utf-8") if path.exists() else "")
    defined, imported = {}, {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            defined |= {each.id: node for each in stored if isinstance(each.ctx, ast.Store)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: (node.module, each.name) for each in node.names}
    return defined, imported


def running(node):
    """The nodes below it, but for annotations and docstrings."""
    yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            is_doc = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            if isinstance(child, ast.AST) and field not in ("annotation", "returns") and not is_doc:
                yield from running(child)


@cache
def contents(module, name):
    """The strings in a definition, and the definitions that it names."""
    defined, imported = names_in(module)
    if name not in defined:
        return [], [imported[name]] if name in imported else []
    strings, named, parts = [], [], set()
    for node in running(defined[name]):
        match node:
            case ast.JoinedStr(values):
                parts.update(values)
                strings.append(
                    "".join(v.value if isinstance(v, ast.Constant) else "X" for v in values)
                )
            case ast.Constant(str(text)) if node not in parts:
                strings.append(text)
            case ast.Attribute(ast.Name(owner), member) if owner in imported:
                named.append((".".join(imported[owner]), member))
            case ast.Name(other):
                named.append((module, other))
    return strings, named


def messages(command):
    function = inspect.unwrap(COMMANDS[command].callback)
    waiting, seen = [(function.__module__, function.__name__)], set()
    while waiting:
        place = waiting.pop()
        if place not in seen and command not in PASSED_OVER.get(".".join(place), ()):
            seen.add(place)
            strings, named = contents(*place)
            yield from ((".".join(place), text) for text in strings if " " in text)
            waiting += named


def wrong_flags(command, text):
    for other, rest in QUOTED.findall(text):
        yield from set(FLAG.findall(rest)) - FLAGS[other]
    text = in_flags(QUOTED.sub("", text), [each.name for each in COMMANDS[command].params])
    yield from set(FLAG.findall(text)) - FLAGS[command]
    yield from KEYWORD.findall(text)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_each_flag_that_its_messages_name(command):
    shown = list(messages(command))
    assert shown
    wrong = [(place, flag) for place, text in shown for flag in wrong_flags(command, text)]
    assert wrong == []


def test_a_keyword_is_shown_as_a_flag_or_not_at_all():
    advice = "it is long; shorten it, or set query_maxlen to cut it"
    assert in_flags(advice, ["query_maxlen"]).endswith("or set --query-maxlen to cut it")
    assert in_flags(advice, []) == "it is long; shorten it"
    assert in_flags("max_vectors must be 1", ["max_vectors"]) == "--max-vectors must be 1"
    assert in_flags("no file max_vectors", ["max_vectors"]) == "no file max_vectors"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_is_spelled_as_its_parameter(command):
    """Some versions of Typer take a flag's case from its placeholder."""
    assert all(flag == flag.lower() for flag in FLAGS[command] if flag.startswith("--"))
