"""Rows of CSV and TSV files, with or without a header. Every value stays a string."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.columns import Schema, assign, excerpt
from latefleet.corpus.files import File
from latefleet.corpus.lines import MAX_ROW_CHARACTERS, BadRow, Scan, check_encoding, unchecked_lines

RawRow = tuple[int, list[str]]  # the line on which a row starts, and its fields
NamedRows = Iterator[tuple[int, dict[str, str]]]

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_SEPARATOR_HINT = re.compile(r"sep=(.)\s*", re.IGNORECASE)  # a first line that Excel understands
_SEPARATORS = ",;\t|"
_DIGIT = re.compile(r"\d")
_ID_SIGN = re.compile(r"[\d/<@]")  # what ids have, and the names of columns seldom do
_PROSE = re.compile(r"(?<!\S)[^\W\d]{2,}\s")
_NUMBERED = re.compile(r"(\D*)\d\t\1\d(\t\1\d)*")  # such as col1 and col2, or pandas' 0 and 1
_POSITION = re.compile(r"@\d+")
_HEAD_ROWS = 10


def read_tsv(path: File, schema: Schema, scan: Scan) -> NamedRows:
    return split_at_tabs(path, unchecked_lines(path, scan), schema, scan)


def split_at_tabs(
    path: File, lines: Iterator[tuple[int, str]], schema: Schema, scan: Scan
) -> NamedRows:
    top = _tab_rows(unchecked_lines(path, Scan())) if scan.stop else None
    advice = "separate fields by tabs; commas as separators, or line breaks in text, need a .csv"
    return name_fields(path, _tab_rows(lines), schema, advice, scan, top)


def read_csv(path: File, schema: Schema, scan: Scan) -> NamedRows:
    advice = "use one separator throughout, and quote text that holds it or a line break"
    return name_fields(path, _csv_rows(path, schema, scan), schema, advice, scan)


def name_fields(
    path: File,
    rows: Iterator[RawRow],
    schema: Schema,
    advice: str,
    scan: Scan,
    top: Iterator[RawRow] | None = None,
) -> NamedRows:
    """Pair each row's fields with the header's names, or with the schema's if there is none.

    `top` is the file's first rows, if `rows` come from only a byte range of it.
    """
    rows = filter(_is_filled, rows)
    head = list(islice(rows if top is None else filter(_is_filled, top), _HEAD_ROWS))
    if not head:
        return
    check_encoding(path, head[0][0], "".join(head[0][1]))
    try:
        names, has_header = _column_names([fields for _, fields in head], schema, advice)
    except InvalidArgument as error:
        raise BadRow(path, head[0][0], str(error)) from None
    for line, fields in chain(head if top is None else (), rows):
        try:
            _check_row(path, line, fields, names, advice)
        except BadRow as row:
            scan.reject(row)
            continue
        if has_header and fields[0].strip() in names:  # joining files repeats their header
            again = [field.strip() for field in fields[: len(names)]]
            if again == names:
                continue
            if sorted(again) == sorted(names):
                cause = "the header comes again in another order; keep the joined files apart"
                raise BadRow(path, line, cause)
        yield line, {name: field for name, field in zip(names, fields, strict=False) if name}


def _check_row(path: File, line: int, fields: list[str], names: list[str], advice: str) -> None:
    check_encoding(path, line, "".join(fields))
    width = len(names)
    if len(fields) < width or any(map(str.strip, fields[width:])):
        cause = f"expected {width} fields ({', '.join(map(excerpt, names))})"
        raise BadRow(path, line, f"{cause}, found {len(fields)}; {advice}")
    # A first column with no name is the row number that pandas and R write.
    if any(field.strip() for name, field in zip(names[1:], fields[1:], strict=False) if not name):
        raise BadRow(path, line, "a value is in a column with no name; name it in the header")


def _is_filled(row: RawRow) -> bool:
    return any(map(str.strip, row[1]))


def _tab_rows(lines: Iterator[tuple[int, str]]) -> Iterator[RawRow]:
    """One row a line. A quote never hides a tab or a line break, so a stray one is harmless."""
    for number, line in lines:
        yield number, [_unquote(field) for field in line.rstrip("\r\n").split("\t")]


def _column_names(head: list[list[str]], schema: Schema, advice: str) -> tuple[list[str], bool]:
    """The names of the columns, and whether the first row is a header that gave them."""
    first = [field.strip() for field in head[0]]
    while not first[-1]:
        first.pop()
    chosen = [column.chosen for column in schema.columns if column.chosen]
    if chosen and all(map(_POSITION.fullmatch, chosen)) and not set(chosen) <= set(first):
        positions = [f"@{n + 1}" for n in range(len(head[0]))]
        assign(schema, tuple(positions))
        return positions, False
    if chosen or _is_header(first, schema):
        named = [name for name in first if name]
        if len(set(named)) < len(named):
            raise InvalidArgument(f"the header {excerpt(first, 200)} repeats a name; rename one")
        assign(schema, tuple(named))
        return first, True
    required = [column for column in schema.columns if column.required]
    if any(all(column.matches(fields) for column in required) for fields in head):
        raise InvalidArgument("there is a row above the header; remove it")
    # The last field of the first row may be an empty text.
    for width in (len(first), len(head[0])):
        for column_order in schema.headerless:
            # Judgments have no text, and a header of theirs is refused as a grade.
            if len(column_order) == width and (
                "text" not in column_order or _starts_with_ids(head)
            ):
                return list(column_order), False
    fix = f"start the file with a header that names {', '.join(each.name for each in required)}"
    if len(head[0]) == 1:
        fix = advice
    elif flags := [column.flag for column in required if column.flag]:
        by_position = " ".join(f"{flag} @{n}" for n, flag in enumerate(flags, 1))
        fix = (
            f"if that is a header, name the columns with {' and '.join(flags)}; if the file has "
            f"none, give their positions, such as {by_position}"
        )
    raise InvalidArgument(f"cannot tell the columns from {excerpt(first, 200)}; {fix}")


def _starts_with_ids(head: list[list[str]]) -> bool:
    """Whether the first row is clearly data, and the first column clearly holds ids."""
    sentences = sum(len(_PROSE.findall(row[0][:200].strip())) >= 2 for row in head)
    is_numbered = _NUMBERED.fullmatch("\t".join(head[0]).strip())
    if is_numbered or 2 * sentences >= len(head) or not _ID_SIGN.search(head[0][0]):
        return False
    # Beside a short label, a name such as ICD10 is an id only if one below it starts alike.
    first, *below = (_ID_SIGN.split(row[0].strip(), maxsplit=1)[0] for row in head)
    has_label = 1 <= len(" ".join(head[0][1:]).split()) <= 2
    return not (has_label and first and below and first not in below)


def _is_header(fields: list[str], schema: Schema) -> bool:
    known = [bool(column.matches(fields)) for column in schema.columns]
    return known[0] or (any(known) and not _DIGIT.search(fields[0]))


def _unquote(field: str) -> str:
    return field[1:-1].replace('""', '"') if _QUOTED.fullmatch(field) else field


def _csv_rows(path: File, schema: Schema, scan: Scan) -> Iterator[RawRow]:
    lines = unchecked_lines(path, scan)
    filled = ((n, line) for n, line in lines if line.strip(f"{_SEPARATORS} \r\n"))
    start, first = next(filled, (0, ""))
    check_encoding(path, start, first)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if hint := _SEPARATOR_HINT.fullmatch(first):
        separator, first = hint[1], "\n"
    else:
        separator = _separator(first, schema)
    texts = chain([first], (line for _, line in lines))
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    line = start
    try:
        for fields in reader:
            yield line, fields
            line = start + reader.line_num
    except csv.Error as error:
        advice = "close each quoted field, and double the quotes inside it"
        raise BadRow(path, line, f"broken quoting ({error}); {advice}") from None


def _separator(first_line: str, schema: Schema) -> str:
    """The separator that yields the most known names or, with no header, that follows the id."""

    def evidence(separator: str) -> tuple[int, int]:
        fields = [field.strip(' "\r\n') for field in first_line.split(separator)]
        return sum(bool(column.matches(fields)) for column in schema.columns), -len(fields[0])

    return max((each for each in _SEPARATORS if each in first_line), key=evidence, default=",")
