from pathlib import Path

import numpy as np
import pytest

from latefleet.corpus.documents import Columns, table_row
from latefleet.corpus.lines import BadRow, Scan
from latefleet.corpus.records import to_records


def read(**fields):
    [record] = to_records(Path(), iter([(1, fields)]), Columns().schema(), Scan())
    return table_row(record, False).document


def test_numpys_strings_and_integers_are_read_as_pythons():
    document = read(id=np.int64(7), text=np.str_("river"))
    assert (document.id, document.text, type(document.text)) == ("7", "river", str)


@pytest.mark.parametrize("value", [True, np.True_, 1.5])
def test_other_values_are_not_ids(value):
    with pytest.raises(BadRow, match="string or an integer"):
        read(id=value, text="river")
