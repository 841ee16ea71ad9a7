"""A scoped token's calls, on an index that it shares and on a copy that holds only its own."""

import json
import random
import shutil
from contextlib import ExitStack

import pytest

from coordinator import Searcher
from coordinator.rpc.access import Access
from coordinator.rpc.scoped_writes import check_values
from coordinator.rpc.tokens import parse_tokens
from latefleet import Client, Document, PermissionDenied, RetrievalTrace
from latefleet.api.filters import check_filter
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.writer import write_index
from latefleet.v1 import admin_pb2, indexing_pb2, retrieval_pb2
from tests.support.fleet import Fleet
from tests.support.texts import sentences
from tests.support.web import call

OWN, ADMIN = "own-0123456789abcdef", "admin-0123456789abcdef"
TOKENS = f'write:{OWN} {{"tenant": "a"}}\nadmin:{ADMIN}'
OTHERS = {"not": {"tenant": "a"}}
TEXTS = sentences(60, 1)
IDS = [f"d{n}" for n in range(len(TEXTS) + 6)]  # the last are not in the index at first
FILTERS = [
    None,
    {},
    {"tenant": "b"},
    OTHERS,
    {"or": [{"tenant": "b"}, {"n": {"lt": 30}}]},
    {"salary": {"exists": True}},
    {"salari": 1},
    {"n": "text"},
    {"kind": 1},
    {"n": {"gte": 50}},
]
METADATA = [{"tenant": "a", "n": 7}, {"tenant": "a"}, {"tenant": "b"}, {"tenant": None}, {"n": 1}]
METADATA += [{"tenant": ["a", "b"]}, {"tenant": ["a"]}]
ADMINISTRATION = {"scale", "compact", "set_defaults"}


def metadata_of(n):
    own = {"tenant": "a", "n": n, "kind": f"k{n % 4}"}
    return [own, {"tenant": "b", "n": str(n), "salary": n, "kind": n % 4}, {"salary": 0}][n % 3]


def requests(rng):
    """A random body for each method that a scoped token may call."""
    pick, some = rng.choice, lambda: rng.sample(IDS, rng.randint(1, 4))
    query, filter_ = {"query": pick(TEXTS)}, {"filter": pick(FILTERS)}
    plain = {**query, **filter_, "k": pick([1, 5, 50]), "ids": pick([None, None, some()])}
    more = [{}, {"explain": True}, {"offset": 3}, {"group_by": pick(["kind", "salary"])}]
    search = plain | pick([*more, {"exhaustive": True}, {"allow_partial": True}])
    return {
        "search": search,
        "search_batch": {"requests": [search, plain]},
        "rerank": {**query, **filter_, "ids": some(), "explain": rng.random() < 0.5},
        "get": {"ids": some(), "vectors": rng.random() < 0.5},
        "count": filter_,
        "scan": {**filter_, "limit": pick([1, 7, 100]), "after": pick(["", *IDS])},
        "encode": {"queries": [query["query"]]},
        "why": {"search": plain, "id": pick(IDS)},
        "status": None,
        "upsert": {
            "documents": [{"id": pick(IDS), "text": pick(TEXTS), "metadata": pick(METADATA)}]
        },
        "update": {"patches": [{"id": id_, "metadata": pick(METADATA)} for id_ in some()[:2]]},
        "delete": pick([{"ids": some()[:2]}, {"filter": pick([{}, *FILTERS[2:4], *FILTERS[5:]])}]),
    }


def comparable(value):
    """Without what differs between any two servers."""
    if isinstance(value, dict):
        varying = ("generation", "request_id", "cursor")
        return {name: comparable(each) for name, each in value.items() if name not in varying}
    return [comparable(each) for each in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def fleets(texts, tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("tenants"), resolve(str(texts.with_name("model")))
    documents = [Document(IDS[n], text, metadata_of(n)) for n, text in enumerate(TEXTS)]
    vectors = Encoder(spec).encode_documents(TEXTS)
    write_index(folder / "shared", documents, vectors, encoder=spec.to_json())
    with Searcher.open(shutil.copytree(folder / "shared", folder / "alone")) as alone:
        assert alone.delete(filter=OTHERS).existed == 40
    options = {"access": Access(parse_tokens(TOKENS, "")), "http": ("127.0.0.1", 0)}
    with ExitStack() as stack:
        yield [stack.enter_context(Fleet(folder / n, **options)) for n in ("shared", "alone")]


def test_every_method_is_tried_here_or_refused_to_a_scoped_token(fleets):
    files = (each.DESCRIPTOR for each in (retrieval_pb2, indexing_pb2, admin_pb2))
    services = [service for file in files for service in file.services_by_name.values()]
    names = {method.name.lower() for service in services for method in service.methods}
    covered = requests(random.Random(0)).keys() | ADMINISTRATION
    assert names == {name.replace("_", "") for name in covered}
    for name in ADMINISTRATION:
        assert call(fleets[0].url, f"/v1/{name}", {}, authorization=f"Bearer {OWN}").status == 403
    with pytest.raises(PermissionDenied):
        fleets[0].options.access.check(
            "/latefleet.v1.Retrieval/New", {"authorization": f"Bearer {OWN}"}
        )


def test_no_sequence_of_calls_reads_or_changes_another_tenants_documents(fleets):
    rng, succeeded = random.Random(0), set()
    with Client(fleets[0].address, token=ADMIN) as admin:
        others = list(admin.scan(OTHERS, vectors=True))
        for _ in range(250):
            name, body = rng.choice(list(requests(rng).items()))
            is_taken = name == "upsert" and body["documents"][0]["id"] in {d.id for d in others}
            shared, *alone = (
                call(fleet.url, f"/v1/{name}", body, authorization=f"Bearer {OWN}")
                for fleet in fleets[: 1 if is_taken else 2]
            )
            if is_taken:  # all tenants share one space of ids, so this much must differ
                assert shared.status == 403 and "salary" not in json.dumps(shared.json)
                continue
            assert shared.status == alone[0].status < 500, (name, body)
            assert comparable(shared.json) == comparable(alone[0].json), (name, body)
            succeeded |= {name} if shared.status == 200 else set()
        after = list(admin.scan(OTHERS, vectors=True))
        assert admin.count({"tenant": "b"}) == 20
    assert succeeded == requests(rng).keys()
    assert len(after) == 40 and after == others
    assert all(
        (one.vectors == other.vectors).all() for one, other in zip(after, others, strict=True)
    )


@pytest.mark.parametrize(
    ("scope", "allowed", "refused"),
    [
        ({"t": "a"}, {"t": ["a"], "u": "b"}, {"t": ["a", "b"]}),
        ({"o.t": {"in": ["a", 1]}}, {"o": {"t": [1.0, "a"]}}, {"o": {"t": "a"}, "o.t": True}),
        ({"or": [{"t": "a", "n": 1}, {"t": "c"}]}, {"t": "c", "n": 2}, {"t": ["c", "b"]}),
        ({"t": "2025-03-01", "u": {"contains": 1}}, {"t": "2025-03-01", "u": [1, 2]}, {"t": "b"}),
    ],
)
def test_a_write_cannot_also_land_in_another_scope(scope, allowed, refused):
    check_values(check_filter(scope), [Document("d", metadata=allowed)])
    with pytest.raises(PermissionDenied, match="outside this token's scope"):
        check_values(check_filter(scope), [Document("d", metadata=refused)])


def test_a_scoped_client_sees_its_own_documents_and_its_own_mistakes(fleets):
    with (
        Client(fleets[0].address, token=OWN) as own,
        Client(fleets[0].address, token=ADMIN) as admin,
    ):
        written = own.upsert([{"id": "new", "text": "river", "metadata": {"tenant": "a", "x": 1}}])
        count = admin.count({"tenant": "a"})
        assert 0 < count == own.count() == own.status().documents == written.documents
        result = own.search("river", 100)
        assert len(result.hits) == count and result.trace == RetrievalTrace()
        [warning] = own.search("river", filter={"salary": 1}).warnings
        assert "no document has that field" in warning and "tenant" in warning
        cursor = admin.scan(page_size=1).cursor
        assert list(own.scan(cursor=cursor, page_size=3)) == list(admin.scan({"tenant": "a"}))
