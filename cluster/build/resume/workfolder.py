"""The hidden folder inside an index where a build keeps finished work until its commit."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cluster.build.resume.scratch import scratch_folder
from latefleet.api.errors import DamagedIndex
from latefleet.corpus.files import as_file, open_array
from latefleet.index.manifest import WORK
from latefleet.storage.store import Store


@dataclass(frozen=True, slots=True)
class WorkFolder:
    """Where one build keeps its files. A file exists only once it is complete.

    Its name is random, so that a worker that outlives a killed build cannot write into the next.
    """

    store: Store
    name: str

    def key(self, file: str) -> str:
        return f"{WORK}/{self.name}/{file}"

    def has(self, file: str) -> bool:
        return self.store.exists(self.key(file))

    def files(self, folder: str) -> set[str]:
        return {key.removeprefix(self.key("")) for key in self.store.list(self.key(folder))}

    def drop(self, files: Iterable[str]) -> None:
        self.store.delete(map(self.key, files))

    def save(self, file: str, arrays: Mapping[str, Any]) -> None:
        np.savez(content := io.BytesIO(), **arrays)
        self.store.write(self.key(file), content.getvalue())

    def load(self, file: str) -> dict[str, np.ndarray]:
        try:
            with np.load(io.BytesIO(self.store.read(self.key(file)))) as arrays:
                return dict(arrays)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise self._damaged(file, error) from None

    def save_rows(self, file: str, rows: np.ndarray) -> None:
        np.save(content := io.BytesIO(), rows)
        self.store.write(self.key(file), content.getvalue())

    def rows(self, file: str) -> Any:
        """What `save_rows` saved, to be read a slice at a time."""
        return open_array(as_file(self.store.location) / self.key(file))

    def save_json(self, file: str, value: Any) -> None:
        self.store.write(self.key(file), json.dumps(value).encode())

    def load_json(self, file: str) -> Any:
        try:
            return json.loads(self.store.read(self.key(file)))
        except ValueError as error:
            raise self._damaged(file, error) from None

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder on this node, from which files are linked into a local index."""
        parent = self.store.folder / self.key("") if self.store.is_local else None
        with TemporaryDirectory(dir=parent) if parent else scratch_folder() as folder:
            yield Path(folder)

    def _damaged(self, file: str, error: Exception) -> DamagedIndex:
        root = self.store.location
        return DamagedIndex(
            f"{root}/{self.key(file)} is damaged ({error}); delete {root}/{WORK} and build again"
        )
