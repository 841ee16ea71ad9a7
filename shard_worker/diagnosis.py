"""The stage at which a cascade drops a document, told by running parts of it again.

It sees a back end only from outside, so the kernels pay nothing for it.
"""

import numpy as np

from latefleet.api.explanations import PROBE, PRUNE, SELECT
from shard_worker.cascade import Backend
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan


def last_stage(
    backend: Backend,
    document_map: DocumentMap,
    query: np.ndarray,
    plan: Plan,
    allowed: np.ndarray | None,
    ordinal: int,
) -> str:
    """The last stage that a document enters, of those before the rescore.

    The document must be among the best k: a back end with no shortlist shows only those.
    """
    if plan.exhaustive:
        return SELECT
    all_survivors = plan._replace(
        min_ndocs=plan.max_pruned, max_ndocs=plan.max_pruned, max_vectors=document_map.vectors
    )
    if ordinal in backend.search((query,), all_survivors, allowed)[0].ordinals:
        return SELECT
    alone = np.arange(len(document_map.ids)) == document_map.rows[ordinal]
    return PRUNE if backend.search((query,), plan, alone)[0].trace.candidate_docs else PROBE
