"""MaxSim, and the losses on it. An example's first document is the relevant one."""

import torch
from torch import Tensor
from torch.nn import functional


def maxsim(queries: Tensor, documents: Tensor, kept: Tensor) -> Tensor:
    """[queries, documents], from [queries, tokens, dim] and [documents, tokens, dim].

    A query's padding is zero vectors. `kept` [documents, tokens] marks a document's real vectors,
    and a document with none scores 0.
    """
    products = torch.einsum("qid,njd->qinj", queries, documents)
    return products.masked_fill(~kept, -1.0).max(dim=-1).values.sum(dim=1) * kept.any(dim=1)


def batch_loss(
    scores: Tensor, teacher: Tensor | None, relevant: Tensor, temperature: float
) -> Tensor:
    """ColBERTv2's loss, or without a teacher ColBERT's.

    scores    [examples, examples, 1 + negatives]: every query against every example's documents
    teacher   [examples, 1 + negatives]
    relevant  shaped as `scores`: which documents are judged relevant to the query
    """
    logits = scores / temperature
    own = logits.diagonal().T
    if teacher is None:
        return triples(own)
    return distillation(own, teacher) + in_batch(logits, relevant)


def triples(own: Tensor) -> Tensor:
    """The cross-entropy of choosing the relevant document over one negative."""
    return functional.softplus(own[:, 1:] - own[:, :1]).mean()


def distillation(own: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) over each example's documents."""
    student, wanted = own.log_softmax(dim=1), teacher.log_softmax(dim=1)
    return functional.kl_div(student, wanted, reduction="batchmean", log_target=True)


def in_batch(logits: Tensor, relevant: Tensor) -> Tensor:
    """The cross-entropy of choosing the relevant document over other examples' documents.

    An example's own negatives are left to the teacher, since some are relevant but unjudged.
    """
    examples = torch.arange(len(logits), device=logits.device)
    excluded = relevant.clone()
    excluded[examples, examples] = True
    excluded[examples, examples, 0] = False
    choices = logits.masked_fill(excluded, -torch.inf).flatten(1)
    return functional.cross_entropy(choices, examples * logits.shape[2])
