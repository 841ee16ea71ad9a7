"""Yields the pooled vectors of some units in blocks, whether they are given, saved or encoded."""

from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

import numpy as np

from cluster.build.plan import BuildPlan, loaded
from cluster.build.scan.batches import lengths_file
from cluster.build.units import Unit
from cluster.build.vectors.device import Vectors
from cluster.build.vectors.encoding import encode_units
from latefleet.api.errors import InvalidArgument

BLOCK_BYTES = 2**23


def blocks(
    plan: BuildPlan, units: Sequence[Unit], saved: Container[int], checked: bool = False
) -> Iterator[Vectors]:
    """`saved` has the numbers of the units that the sample encoded. Only a CPU checks vectors."""
    if plan.given:
        for unit in units:
            yield from _given_blocks(plan, unit, checked)
        return
    encoded = iter(encode_units(plan, [unit for unit in units if unit.number not in saved]))
    parts = [
        plan.work.load(unit.encoded_file)["vectors"] if unit.number in saved else next(encoded)
        for unit in units
    ]
    block = plan.open_device().join(parts)
    yield _checked(block, 0, "the model") if checked else block


def _given_blocks(plan: BuildPlan, unit: Unit, checked: bool) -> Iterator[Vectors]:
    assert plan.given is not None
    step, pool = max(1, BLOCK_BYTES // (2 * plan.dim)), plan.settings.pool
    if pool == 1:
        cuts = np.array([*range(0, unit.rows, step), unit.rows])
    else:  # pooling needs whole documents, so blocks end between them
        lengths = loaded(plan.work, lengths_file(unit.batch))["lengths"][slice(*unit.bounds)]
        ends = np.cumulative_sum(lengths, include_initial=True)
        cuts = np.unique([*ends[np.searchsorted(ends, range(0, unit.rows, step))], unit.rows])
    ranges = [slice(*bounds) for bounds in pairwise((unit.first_row + cuts).tolist())]
    for number, block in enumerate(plan.given.read(unit.part, ranges)):
        start, stop = cuts[number : number + 2]
        if checked:
            _checked(block, unit.first_row + start, plan.given.label(unit.part))
        if pool > 1:
            block = plan.open_device().pool(
                block, np.diff(ends[(start <= ends) & (ends <= stop)]), pool
            )
        yield block


def _checked(block: np.ndarray, first_row: int, source: object) -> np.ndarray:
    from latefleet.codec.codebook import check_unit_vectors

    try:
        check_unit_vectors(block, first_row)
    except InvalidArgument as error:
        raise InvalidArgument(f"{source}: {error}") from None
    return block
