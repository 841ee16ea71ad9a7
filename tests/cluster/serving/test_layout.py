import pytest

from cluster.serving.layout import Layout, load_layout, save_layout
from latefleet import InvalidArgument


def test_each_service_has_a_saved_layout_of_its_own(tmp_path):
    save_layout(tmp_path, "a", Layout(4, 2))
    assert (load_layout(tmp_path, "a"), load_layout(tmp_path, "b")) == (Layout(4, 2), None)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"shards": null, "replicas": 1}',
        '{"shards": "2", "replicas": 1}',
        '{"shards": 2}',
    ],
)
def test_a_damaged_layout_is_named(tmp_path, text):
    save_layout(tmp_path, "a", Layout())
    (tmp_path / "layouts" / "a.json").write_text(text)
    with pytest.raises(InvalidArgument, match=r"a\.json"):
        load_layout(tmp_path, "a")
