"""A term is a field, a kind of value and the value's key, as bytes that sort as the values do."""

import sys
from collections.abc import Iterable
from enum import IntEnum
from hashlib import blake2b
from math import inf, nextafter
from struct import Struct

MAX_TEXT_BYTES = 256  # a longer text's key is its start and a digest
DIGEST_BYTES = 16
FIELD_END = b"\xfe"  # no UTF-8 text has this byte, or the next
_DIGESTED = b"\xff"
_MAX_FIELD_BYTES = 64
_INVERTED = bytes(reversed(range(256)))
_EXACT = 2**53  # every integer up to this is a float
_pack = Struct(">Bd").pack


class Kind(IntEnum):
    """The numbers are stored. Text has one of the first three kinds, and one for what it spells."""

    WORDS = 0
    NUMERAL = 1  # text that spells a number or a code
    OTHER_TEXT = 2  # blank, or a date
    NUMBER = 3
    BOOLEAN = 4
    NULL = 5
    LIST = 6
    OBJECT = 7
    SPELLED_NUMBER = 8
    SPELLED_BOOLEAN = 9
    TIMESTAMP = 10
    MONTH = 11
    CODE = 12
    SEPARATED = 13
    REPEATED = 14  # a document has the field several times, as on a path through a list


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def field_key(path: bytes) -> bytes:
    """Digests the start of a long path. The key of a path's start may stand in for that start."""
    key, rest = path[:_MAX_FIELD_BYTES], memoryview(path)[_MAX_FIELD_BYTES:]
    while rest:
        key = _DIGESTED + _digest(key).hex().encode()
        room = _MAX_FIELD_BYTES - len(key)
        key, rest = key + rest[:room], rest[room:]
    return key


def column_key(field: bytes, kind: int) -> bytes:
    """What every term of one field and kind begins with."""
    return b"%b%b%c" % (field, FIELD_END, kind)


def text_keys(texts: Iterable[str]) -> list[bytes]:
    keys = [text.encode("utf-8", "surrogatepass") for text in texts]
    if max(map(len, keys), default=0) <= MAX_TEXT_BYTES:
        return keys
    return [k if len(k) <= MAX_TEXT_BYTES else k[:MAX_TEXT_BYTES] + _digest(k) for k in keys]


def number_key(number: float) -> bytes:
    """Integers and floats share one exact order: the float at or below, then what is left."""
    if number < 0:
        return number_key(-number).translate(_INVERTED) + b"\xff"
    if number <= _EXACT or number == inf:
        return _pack(0x80, abs(number))  # -0.0 is 0.0
    below = float(min(number, sys.float_info.max))
    below = nextafter(below, 0) if below > number else below
    if not (left := int(number) - int(below)):
        return _pack(0x80, below)
    size = (left.bit_length() + 7) // 8
    return _pack(0x80, below) + b"\x01" + size.to_bytes(4) + left.to_bytes(size)


def instant_key(nanoseconds: int) -> bytes:
    return (nanoseconds + 2**71).to_bytes(9)


def boolean_key(value: bool) -> bytes:
    return b"\x01" if value else b"\x00"


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=DIGEST_BYTES).digest()
