import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from tests.support.tiny_model import write_tiny_model

TEXTS = ["river", "the toll bridge, and the water!", "multipart upload error " * 7]


@pytest.fixture(scope="module")
def colbert():
    return Encoder(resolve(), threads=2)


def lowest_cosine(ours, theirs):
    assert [len(vectors) for vectors in ours] == [len(vectors) for vectors in theirs]
    ours, theirs = np.concatenate(ours), np.concatenate(theirs, dtype=np.float32)
    return ((ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)).min()


@pytest.mark.model
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_every_vector_matches_colbert_ai(shared, colbert, precision):
    texts = json.loads((shared / "reference/encoder-texts.json").read_bytes())
    expected = np.load(shared / "reference/encoder-vectors.npz")
    encoder = colbert if precision == "auto" else Encoder(colbert.spec, precision=precision)
    documents = encoder.encode_documents(texts["documents"], truncate=300, keep_unreadable=True)
    stored = encoder.encode_documents(texts["documents"], truncate=300)
    for text, ours, whole in zip(texts["documents"], stored, documents, strict=True):
        is_punctuation = not any(map(str.isalnum, text))
        np.testing.assert_allclose(ours, whole[:0] if is_punctuation else whole, atol=1e-5)
    for kind, vectors in [
        ("query", encoder.encode_queries(texts["queries"], query_maxlen=32)),
        ("document", documents),
    ]:
        assert (
            lowest_cosine(vectors, [expected[f"{kind}_{n}"] for n in range(len(vectors))]) > 0.999
        )


@pytest.mark.model
def test_an_answer_past_the_first_window_is_found(colbert):
    filler = "The committee met again and discussed the budget for next year. " * 50
    text = filler + "Water boils at one hundred degrees Celsius."
    (query,) = colbert.encode_queries(["boiling point of water"])
    (whole,), (cut,) = colbert.encode_documents([text]), colbert.encode_documents([text], 512)
    assert (query @ whole.T).max(axis=1).sum() > (query @ cut.T).max(axis=1).sum() + 5


@given(texts=st.lists(st.text(max_size=300), max_size=4), truncate=st.none() | st.integers(4, 200))
def test_any_document_gives_the_counted_number_of_unit_vectors(tiny_encoder, texts, truncate):
    encoded = [vectors for vectors, _ in tiny_encoder.encode_passages(texts, truncate)]
    counts = [tiny_encoder.tokenizer.split(text, truncate).count() for text in texts]
    assert list(map(len, encoded)) == counts
    for vectors in encoded:
        assert vectors.dtype == np.float32 and vectors.flags.c_contiguous
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


def test_unreadable_documents_keep_their_place_and_get_no_vectors(tiny_encoder):
    encoded = tiny_encoder.encode_documents(["", "?!...", "river", "🍕", "river 🍕"])
    assert [each.shape for each in encoded] == [(length, 32) for length in (0, 0, 4, 0, 4)]
    assert tiny_encoder.encode_documents(["🍕 🍕 river"], truncate=5)[0].shape == (0, 32)


@pytest.mark.model
def test_unknown_tokens_do_not_match_one_another(colbert):
    (query,) = colbert.encode_queries(["สวัสดีครับ price"])
    documents = colbert.encode_documents(["The price of rice rose in 2024.", "great party 🍕"])
    related, unrelated = ((query @ each.T).max(axis=1).sum() for each in documents)
    assert related > unrelated


@given(lengths=st.lists(st.integers(1, 120), min_size=2, max_size=12))
def test_vectors_are_identical_alone_and_in_any_batch(tiny_encoder, lengths):
    texts = [("the toll of a river " * 30).split()[:length] for length in lengths]
    texts = [" ".join(words) for words in texts]
    for encode in (tiny_encoder.encode_queries, tiny_encoder.encode_documents):
        for text, batched in zip(texts, encode(texts), strict=True):
            np.testing.assert_array_equal(batched, encode([text])[0])


def test_fp32_vectors_agree_alone_and_in_a_batch(tiny_spec):
    encode = Encoder(tiny_spec, precision="fp32").encode_queries
    for text, batched in zip(TEXTS[:2], encode(TEXTS[:2]), strict=True):
        np.testing.assert_allclose(batched, encode([text])[0], atol=1e-5)


def test_half_precision_agrees_with_the_default(tiny_spec, tiny_encoder):
    halves = Encoder(tiny_spec, precision="fp16").encode_documents(TEXTS)
    assert halves[0].dtype == np.float32
    assert lowest_cosine(halves, tiny_encoder.encode_documents(TEXTS)) > 0.9999


def test_a_model_that_the_kernels_do_not_cover_runs_on_transformers(tmp_path):
    spec = resolve(write_tiny_model(tmp_path, hidden_act="relu"))
    encoder = Encoder(spec)
    assert encoder.precision == "fp32"
    assert encoder.encode_queries(["river"])[0].shape == (32, 32)
    with pytest.raises(InvalidArgument, match="int16"):
        Encoder(spec, precision="int16")


@pytest.mark.parametrize(
    "option", [{"device": "tpu"}, {"device": "cuda:99"}, {"precision": "int4"}, {"threads": 0}]
)
def test_a_bad_option_is_refused_by_name(tiny_spec, option):
    with pytest.raises(InvalidArgument, match=next(iter(option))):
        Encoder(tiny_spec, **option)


def test_one_string_is_not_taken_for_a_list_of_letters(tiny_encoder):
    with pytest.raises(InvalidArgument, match="list of strings"):
        tiny_encoder.encode_documents("river")


def test_the_default_path_imports_neither_torch_nor_transformers(tiny_spec):
    program = (
        "import sys; from latefleet.encoder import checkpoint, encoder;"
        "encoder.Encoder(checkpoint.resolve(sys.argv[1])).warm();"
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tiny_spec.name], text=True)
    assert output.strip() == "[]"
