"""The rows that the cascade ranks: one for each passage of each document."""

from collections.abc import Mapping

import numpy as np


def passage_rows(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`longest_row`, and if some document has several passages, `first_rows` and `row_offsets`."""
    offsets, derived = arrays["offsets"], {}
    if len(arrays.get("passages", ())):
        listed = np.diff(arrays["passage_offsets"])
        rows = np.maximum(listed, 1)
        lengths = np.repeat(np.diff(offsets), rows)
        lengths[np.repeat(listed > 0, rows)] = arrays["passages"][:, 0]
        offsets = derived["row_offsets"] = np.cumulative_sum(lengths, include_initial=True)
        derived["first_rows"] = np.cumulative_sum(rows, include_initial=True)
        assert np.array_equal(offsets[derived["first_rows"]], arrays["offsets"])
    return derived | {"longest_row": np.diff(offsets).max(initial=0, keepdims=True)}
