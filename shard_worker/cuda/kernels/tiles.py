"""How much of its work each kernel takes at once. No tile changes which documents are found."""

from typing import NamedTuple

import triton


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    programs: int = 1  # for a lone query, if the kernel divides one query's work

    @property
    def options(self) -> dict[str, int]:
        # Most loads are gathers, whose wait other programs hide better than a pipeline does.
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps} | _UNPIPELINED

    def programs_each(self, batch: int) -> int:
        """For each query of a batch. A large batch keeps the GPU busy with few."""
        return max(self.programs // batch, self.programs // 64, 1)


class Tiles(NamedTuple):
    scoring: Tile  # centroids by dimensions
    opening: Tile  # query vectors by cells
    marking: Tile  # query vectors by list entries
    sweeping: Tile  # of one pass over a long list
    ranking: Tile  # queries by candidates
    selecting: Tile  # queries by survivors
    estimating: Tile  # documents' vectors by dimensions
    rescoring: Tile  # documents' vectors by bytes of a residual
    rescoring_long: Tile  # the same, where a few long documents would leave most of the GPU idle


_UNPIPELINED = {"num_stages": 1}
GPU = Tiles(
    scoring=Tile(256, 64, 8),
    opening=Tile(1, 1024, 8),
    marking=Tile(1, 256, 8, 16),
    sweeping=Tile(16, 64, 4, 512),
    ranking=Tile(1, 2048, 8),
    selecting=Tile(1, 32, 1),
    estimating=Tile(64, 128, 4, 4096),
    rescoring=Tile(64, 32, 4, 2048),
    rescoring_long=Tile(256, 32, 8, 1024),
)
# The interpreter's time goes by the number of steps, and hardly by their size.
INTERPRETER = Tiles(
    scoring=Tile(2048, 64),
    opening=Tile(128, 256),
    marking=Tile(128, 64),
    sweeping=Tile(4, 2048),
    ranking=Tile(16, 1024),
    selecting=Tile(16, 64),
    estimating=Tile(2048, 128),
    rescoring=Tile(2048, 32),
    rescoring_long=Tile(2048, 32),
)
current = INTERPRETER if triton.knobs.runtime.interpret else GPU
