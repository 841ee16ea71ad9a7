"""nDCG@10 on held-out queries, each ranking the candidates of them all."""

import torch

from cluster.quality import evaluation
from cluster.training.examples import Examples
from cluster.training.student import Student
from cluster.training.team import Team


@torch.no_grad()
def validate(student: Student, examples: Examples, truncate: int, team: Team) -> float:
    held, tokenizer = examples.validation, student.tokenizer
    pool = sorted({document for each in held for document in each["documents"]})
    queries = [tokenizer.query(each["query"]) for each in held]
    documents = [student.window(examples.text(row), truncate) for row in pool]
    # Every worker needs a query and a document to encode, so too few are repeated.
    queries += queries[:1] * (team.size - len(queries))
    documents += documents[:1] * (team.size - len(documents))
    scores = student(queries, documents)[: len(held), : len(pool)]
    best = scores.topk(min(evaluation.DEPTH + 1, len(pool))).indices.tolist()
    run = {
        str(n): {str(pool[place]): 0.0 for place in places if pool[place] != held[n].get("own")}
        for n, places in enumerate(best)
    }
    qrels = {
        str(n): dict(zip(map(str, each["relevant"]), each["grades"], strict=True))
        for n, each in enumerate(held)
    }
    return evaluation.relevance(run, qrels)["nDCG@10"]
