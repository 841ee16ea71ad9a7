"""Queries and relevance judgments (qrels), in BEIR's, MS MARCO's and TREC's formats."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.columns import Column, Schema, excerpt
from latefleet.corpus.delimited import name_fields, read_tsv, split_at_tabs
from latefleet.corpus.files import File, as_file, format_of
from latefleet.corpus.lines import Scan, read_lines
from latefleet.corpus.records import TABLE_READERS, Record, read_records, to_records

_QUERIES = Schema(
    columns=(
        Column("id", ("query_id", "qid", "topic_id", "question_id"), outranks_aliases=False),
        # Beside a question, `text` is as likely to be its answer.
        Column("text", ("query", "question", "query_text"), outranks_aliases=False),
    ),
    headerless=(("id", "text"),),
)
_QRELS = Schema(
    columns=(
        Column("query-id", ("qid", "query", "topic", "topic_id")),
        Column("corpus-id", ("doc_id", "document_id", "docno", "pid", "passage_id")),
        Column("score", ("relevance", "rel", "label", "grade")),
    ),
    headerless=(
        ("query-id", "corpus-id", "score"),
        ("query-id", "iteration", "corpus-id", "score"),
    ),
)
_MAX_GRADE = 2**31 - 1


def read_queries(path: str | File) -> dict[str, str]:
    """Query id to text, in the file's order. A file of no known format is read as TSV."""
    path = as_file(path)
    if format_of(path) in TABLE_READERS:
        records = read_records(path, _QUERIES)
    else:
        records = to_records(path, read_tsv(path, _QUERIES, Scan()), _QUERIES, Scan())
    queries: dict[str, str] = {}
    lines: dict[str, int] = {}
    for record in records:
        query = record.id("id")
        if query in lines:
            raise record.error(f"line {lines[query]} has the id {excerpt(query)} too; change one")
        queries[query], lines[query] = record.text("text"), record.line
        if not queries[query]:
            raise record.error(f"query {excerpt(query)} has no text; fill it in or remove it")
    if not queries:
        raise InvalidArgument(f"{path} holds no queries")
    return queries


def read_qrels(path: str | File) -> dict[str, dict[str, int]]:
    """Query id to document id to grade."""
    path = as_file(path)
    qrels: dict[str, dict[str, int]] = {}
    for record in _judgments(path):
        query, document = record.id("query-id"), record.id("corpus-id")
        grade = _grade(record)
        if (earlier := qrels.setdefault(query, {}).setdefault(document, grade)) != grade:
            raise record.error(
                f"document {excerpt(document)} already has the score {earlier} "
                f"for query {excerpt(query)}; keep one"
            )
    if not qrels:
        raise InvalidArgument(f"{path} holds no judgments")
    return qrels


def _grade(record: Record) -> int:
    score = record.values["score"]
    with suppress(ValueError):
        if (grade := float(str(score))).is_integer() and abs(grade) <= _MAX_GRADE:
            return int(grade)
    raise record.error(f"the score {excerpt(score)} must be a whole number")


def _judgments(path: File) -> Iterator[Record]:
    if format_of(path) in TABLE_READERS.keys() - {".tsv"}:
        return read_records(path, _QRELS)
    # TREC's files are split at any white space, and are often named .tsv all the same.
    lines = read_lines(path)  # only once, since it may be a pipe
    number, first = next((each for each in lines if each[1].strip()), (0, ""))
    lines = chain([(number, first)], lines)
    if first.strip().count("\t") >= 2:
        return to_records(path, split_at_tabs(path, lines, _QRELS, Scan()), _QRELS, Scan())
    rows = ((number, line.split()) for number, line in lines)
    advice = "separate fields by spaces, or by tabs if an id holds a space; commas need a .csv"
    return to_records(path, name_fields(path, rows, _QRELS, advice, Scan()), _QRELS, Scan())
