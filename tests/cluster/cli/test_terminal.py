from hypothesis import given
from hypothesis import strategies as st

from cluster.cli.terminal import print_table, printable


@given(st.text(st.characters(max_codepoint=0xA0)))
def test_no_control_character_reaches_the_terminal(text):
    assert all(c.isprintable() or c in "\n\t\xa0" for c in printable(text))


def test_a_table_keeps_markup_and_shows_escapes(capsys):
    print_table([("n", "text"), (1000, "[red]a[/]\x1b[2J\nb")])
    assert capsys.readouterr().out == "    n  text\n1,000  [red]a[/]\\x1b[2J b\n"
