import subprocess
import sys

from tests.support.tiny_model import write_tiny_model

PROGRAM = """
import multiprocessing, sys, latefleet

documents = [{"id": word, "text": word} for word in ("river", "toll", "water")]
searcher = latefleet.build(documents, sys.argv[1], model=sys.argv[2])

def use(word):
    searcher.upsert([{"id": f"new {word}", "text": f"the {word} part"}])
    searcher.compact()
    print(len(searcher.search(word).hits), flush=True)
    searcher.close()

use("river")
child = multiprocessing.get_context("fork").Process(target=use, args=("toll",), daemon=True)
child.start()
child.join(60)
"""


def test_a_searcher_that_has_been_used_searches_and_writes_in_a_forked_child(tmp_path):
    arguments = tmp_path / "index", write_tiny_model(tmp_path / "model")
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments]).split() == [
        b"4",
        b"5",
    ]
