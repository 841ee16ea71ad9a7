"""Computes nDCG@10 on held-out queries. Each one ranks the pooled candidates of all of them."""

import torch

from cluster.quality import evaluation
from cluster.training.examples import Examples
from cluster.training.process_group import ProcessGroup
from cluster.training.student import Student


@torch.no_grad()
def validate(student: Student, examples: Examples, truncate: int, group: ProcessGroup) -> float:
    held_out, tokenizer = examples.validation, student.tokenizer
    candidates = sorted({document for each in held_out for document in each["documents"]})
    queries = [tokenizer.query(each["query"]) for each in held_out]
    documents = [student.window(examples.text(row), truncate) for row in candidates]
    # Every worker needs a query and a document to encode, so short lists are padded with repeats.
    queries += queries[:1] * (group.size - len(queries))
    documents += documents[:1] * (group.size - len(documents))
    scores = student(queries, documents)[: len(held_out), : len(candidates)]
    best = scores.topk(min(evaluation.DEPTH + 1, len(candidates))).indices.tolist()
    run = {
        str(n): {
            str(candidates[place]): 0.0
            for place in places
            if candidates[place] != held_out[n].get("own")
        }
        for n, places in enumerate(best)
    }
    qrels = {
        str(n): dict(zip(map(str, each["relevant"]), each["grades"], strict=True))
        for n, each in enumerate(held_out)
    }
    return evaluation.relevance(run, qrels)["nDCG@10"]
