from math import exp, log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.training


def loss_of(scores, teacher, relevant, temperature):
    import torch

    from cluster.training.losses import batch_loss

    teacher = None if teacher is None else torch.tensor(teacher)
    return batch_loss(torch.tensor(scores), teacher, torch.tensor(relevant), temperature).item()


# Logarithms, so that each softmax is a ratio of whole numbers.
SCORES = np.log([[[3.0, 1.0], [2.0, 1.0]], [[1.0, 3.0], [4.0, 4.0]]])
TEACHER = np.log([[1.0, 1.0], [4.0, 1.0]])
UNJUDGED = np.zeros((2, 2, 2), bool)


def test_the_distillation_loss_has_the_value_worked_out_on_paper():
    # The student says 3/4, 1/4 and 1/2, 1/2. The teacher says 1/2, 1/2 and 4/5, 1/5.
    divergence = 0.5 * log(2 / 3) + 0.5 * log(2) + 0.8 * log(8 / 5) + 0.2 * log(2 / 5)
    in_batch = -log(3 / (3 + 2 + 1)) - log(4 / (4 + 1 + 3))
    expected = pytest.approx((divergence + in_batch) / 2)
    assert loss_of(SCORES, TEACHER, UNJUDGED, 1.0) == expected
    assert loss_of(SCORES / 20, TEACHER, UNJUDGED, 0.05) == expected


def test_the_triples_loss_has_the_value_worked_out_on_paper():
    assert loss_of(SCORES, None, UNJUDGED, 1.0) == pytest.approx(-(log(3 / 4) + log(1 / 2)) / 2)


@given(st.integers(1, 5), st.integers(2, 5), st.floats(0.1, 4), st.integers(0, 99))
def test_both_losses_equal_their_definitions(examples, ways, temperature, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(20, 2, (examples, examples, ways))
    teacher = rng.normal(0, 4, (examples, ways))
    relevant = rng.random(scores.shape) < 0.3
    distilled = pairwise = 0.0
    for query in range(examples):
        odds = [[exp(score / temperature) for score in row] for row in scores[query]]
        own, wanted = odds[query], [exp(score) for score in teacher[query]]
        for ours, theirs in zip(own, wanted, strict=True):
            distilled += theirs / sum(wanted) * log(theirs / sum(wanted) / (ours / sum(own)))
        rivals = [
            odds[other][way]
            for other, way in np.ndindex(examples, ways)
            if other != query and not relevant[query, other, way]
        ]
        distilled -= log(own[0] / (own[0] + sum(rivals)))
        pairwise -= sum(log(own[0] / (own[0] + negative)) for negative in own[1:]) / (ways - 1)
    assert loss_of(scores, teacher, relevant, temperature) == pytest.approx(distilled / examples)
    assert loss_of(scores, None, relevant, temperature) == pytest.approx(pairwise / examples)
