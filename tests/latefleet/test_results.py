from latefleet import Hit, Passage, RetrievalTrace, SearchResult

MARKUP = '<script>"&'


def test_a_notebook_shows_text_as_text_and_only_a_hits_passage():
    long = Hit("a", 1.0, "before best after", {}, passage=Passage("best", 7, 11))
    hits = [Hit(MARKUP, 2.0, MARKUP, {"key": MARKUP}), long]
    shown = SearchResult(hits, RetrievalTrace(), 1, warnings=[MARKUP])._repr_html_()
    assert "<script" not in shown and shown.count("&lt;script&gt;") == 4
    assert "best" in shown and "before" not in shown
