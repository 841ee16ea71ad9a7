"""Reads and checks the folder of a colbert-ai index. Tensors are mapped, and no pickle is run."""

import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import NBITS
from latefleet.codec.codebook import UNIT_TOLERANCE
from latefleet.codec.sampling import MAX_CENTROIDS
from latefleet.corpus.columns import excerpt

METADATA = "metadata.json"
_FLOATS = (torch.float16, torch.float32)


class Vectors(NamedTuple):
    codes: np.ndarray  # int32 [n]
    # uint8 [n, dim * nbits / 8]. Dimensions run from each byte's high bits down, and the bits of
    # each bucket are reversed in its field.
    residuals: np.ndarray

    def between(self, start: int, stop: int) -> "Vectors":
        return Vectors(self.codes[start:stop], self.residuals[start:stop])


@dataclass(frozen=True, eq=False)
class PlaidChunk:
    offsets: np.ndarray  # int64 [passages + 1]
    vectors: Vectors


@dataclass(frozen=True, eq=False)
class PlaidIndex:
    """A vector is `centroids[code] + bucket_weights[buckets]`, normalised."""

    folder: Path
    config: dict[str, Any]
    centroids: np.ndarray  # float32 [ncentroids, dim]
    bucket_weights: np.ndarray  # float32 [2 ** nbits], ascending
    lengths: list[np.ndarray]  # each chunk's passages; one that was removed has no vectors

    @classmethod
    def open(cls, folder: Path) -> "PlaidIndex":
        """Reads all but the chunks' vectors."""
        _check_folder(folder)
        metadata = _read_json(folder / METADATA)
        if not isinstance(metadata, dict) or not isinstance(config := metadata.get("config"), dict):
            raise _damaged(folder / METADATA, "it has no config")
        nbits = _count(config, "nbits", folder)
        if nbits not in NBITS:
            raise InvalidArgument(
                f"{folder} has {nbits}-bit residuals, but an index holds 1, 2 or 4; build it again"
            )
        if config.get("similarity", "cosine") != "cosine":
            raise InvalidArgument(
                f"{folder} was made for {excerpt(config['similarity'])} similarity; only cosine "
                "is supported"
            )
        dim, chunks = _count(config, "dim", folder), _count(metadata, "num_chunks", folder)
        if dim % 8:
            raise _damaged(folder / METADATA, f"dim is {dim}, not a multiple of 8")
        plaid = cls(
            folder,
            config,
            _read_centroids(folder / "centroids.pt", dim),
            _read_bucket_weights(folder / "buckets.pt", nbits),
            [_read_lengths(folder / f"doclens.{chunk}.json") for chunk in range(chunks)],
        )
        if not plaid.vectors:
            raise InvalidArgument(f"there are no vectors in {folder}")
        return plaid

    @property
    def dim(self) -> int:
        return self.centroids.shape[1]

    @property
    def nbits(self) -> int:
        return int(self.config["nbits"])

    @property
    def passages(self) -> int:
        return sum(map(len, self.lengths))

    @property
    def vectors(self) -> int:
        return sum(int(lengths.sum(dtype=np.int64)) for lengths in self.lengths)

    def count(self, name: str) -> int | None:
        """A positive whole number in the config, which older releases may not have written."""
        return None if self.config.get(name) is None else _count(self.config, name, self.folder)

    def passage(self, position: int) -> Vectors:
        firsts = np.cumsum([0, *map(len, self.lengths)])
        number = int(np.searchsorted(firsts, position, side="right")) - 1
        chunk = self.chunk(number)
        return chunk.vectors.between(*chunk.offsets[position - firsts[number] :][:2])

    def chunks(self) -> Iterator[PlaidChunk]:
        return map(self.chunk, range(len(self.lengths)))

    def chunk(self, number: int) -> PlaidChunk:
        offsets = np.cumulative_sum(self.lengths[number], dtype=np.int64, include_initial=True)
        rows, width = int(offsets[-1]), self.dim * self.nbits // 8
        basis = f"doclens.{number}.json and {METADATA}"
        path = self.folder / f"{number}.residuals.pt"
        residuals = _array(path, _load(path), (torch.uint8,), (rows, width), basis)
        path = self.folder / f"{number}.codes.pt"
        codes = _array(path, _load(path), (torch.int32,), (rows,), basis)
        if codes.min(initial=0) < 0 or codes.max(initial=0) >= len(self.centroids):
            raise _damaged(path, f"it names a centroid beyond the {len(self.centroids):,} stored")
        return PlaidChunk(offsets, Vectors(codes, residuals))


def _check_folder(folder: Path) -> None:
    wanted = f"name the folder that holds {METADATA} and centroids.pt"
    if not folder.is_dir():
        raise InvalidArgument(f"{folder} is not a folder; {wanted}")
    if (folder / "plan.json").is_file() and not (folder / METADATA).exists():
        raise InvalidArgument(f"colbert-ai has not finished writing {folder}: it has no {METADATA}")
    if not (folder / "centroids.pt").exists():
        # colbert-ai keeps an index in ROOT/EXPERIMENT/indexes/NAME.
        below = (path for depth in (1, 2, 3) for path in folder.glob("*/" * depth + "centroids.pt"))
        if found := next(below, None):
            wanted += f", such as {found.parent}"
        raise InvalidArgument(f"{folder} is not a colbert-ai index; {wanted}")


def _count(stored: dict[str, Any], name: str, folder: Path) -> int:
    value = stored.get(name)
    if type(value) is not int or value < 1:
        raise _damaged(folder / METADATA, f"{name} is {excerpt(value)}, not a positive integer")
    return value


def _read_centroids(path: Path, dim: int) -> np.ndarray:
    centroids = _array(path, _load(path), _FLOATS, (-1, dim), METADATA)
    if not 1 <= len(centroids) <= MAX_CENTROIDS:
        raise InvalidArgument(
            f"{path} has {len(centroids):,} centroids; an index holds 1 to {MAX_CENTROIDS:,}"
        )
    centroids = centroids.astype(np.float32, order="C")
    if not (np.abs(np.linalg.norm(centroids, axis=1) - 1) <= UNIT_TOLERANCE).all():
        raise _damaged(path, "its centroids are not all unit vectors")
    return centroids


def _read_bucket_weights(path: Path, nbits: int) -> np.ndarray:
    stored = _load(path)
    if not isinstance(stored, tuple | list) or len(stored) != 2:
        raise _damaged(path, "it is not a pair of cutoffs and weights")
    weights = _array(path, stored[1], _FLOATS, (2**nbits,), METADATA).astype(np.float32)
    if not (np.abs(weights) <= 2).all() or (np.diff(weights) < 0).any():
        raise _damaged(path, "its weights are not ascending components of a residual")
    return weights


def _read_lengths(path: Path) -> np.ndarray:
    lengths = _read_json(path)
    if not isinstance(lengths, list) or not all(type(n) is int and 0 <= n < 2**31 for n in lengths):
        raise _damaged(path, "it is not a list of lengths")
    return np.array(lengths, np.int32)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise _damaged(path, error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise _damaged(path, error.strerror) from None
    except pickle.UnpicklingError:
        raise _damaged(path, "it holds more than tensors, and is not safe to load") from None
    except Exception as error:  # torch has no class for a file that it cannot parse
        raise _damaged(
            path, f"it is not a whole file from torch.save ({excerpt(str(error))})"
        ) from None


def _array(
    path: Path, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], basis: str
) -> np.ndarray:
    """`shape` comes from the files that `basis` names. In it, -1 is any size."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in dtypes:
        raise _damaged(path, f"it is not a tensor of {' or '.join(map(str, dtypes))}")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(wanted not in (-1, size) for wanted, size in sizes):
        raise _damaged(path, f"its shape is {list(tensor.shape)}, but {list(shape)} by {basis}")
    return tensor.detach().numpy()


def _damaged(path: Path, cause: str | None) -> InvalidArgument:
    return InvalidArgument(f"cannot import {path}: {cause}; copy the whole index again")
