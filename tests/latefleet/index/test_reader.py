import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import DamagedIndex, InvalidArgument
from latefleet.index.manifest import manifest_key, seal
from latefleet.index.partition import split
from latefleet.index.reader import Index
from latefleet.index.verification import verify_index
from latefleet.index.writer import write_index
from latefleet.storage import checksums
from tests.support.stored_indexes import files_of, numbered, read_back, unit_vectors

LENGTHS = [0, 3, 90, 0, 0, 5, 1, 12, 7, 7, 30, 0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    write_index(root, numbered(len(LENGTHS)), unit_vectors(LENGTHS), segment_documents=7)
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved é")


def manifest_path(root, generation):
    return root / manifest_key(generation)


def flip(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def edit_manifest(root, edit):
    stored = json.loads(manifest_path(root, 1).read_bytes())
    del stored["checksum"]
    edit(stored)
    manifest_path(root, 1).write_bytes(seal(json.dumps(stored)[1:].encode()))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "altered": flip,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_file_is_refused_by_name(root, damage):
    for name, content in files_of(root).items():
        damage(root / name)
        with pytest.raises(DamagedIndex, match=re.escape(name)):
            read_back(Index.open(root))
        (root / name).write_bytes(content)


def test_a_change_to_any_byte_of_a_manifest_is_noticed(root):
    path = manifest_path(root, 1)
    for at in [*range(80), *range(80, path.stat().st_size, 97)]:
        flip(path, at)
        with pytest.raises(DamagedIndex, match=path.name):
            Index.open(root)
        flip(path, at)


def test_a_damaged_newest_manifest_is_not_passed_over(root):
    shutil.copy(manifest_path(root, 1), manifest_path(root, 2))
    with pytest.raises(DamagedIndex, match="holds generation 1"):
        Index.open(root)


def test_verify_lists_every_damaged_file(root):
    report = verify_index(root)
    assert (report.damaged, report.files) == ({}, len(files_of(root)))
    assert report.bytes == sum(map(len, files_of(root).values()))
    names = [name for name in files_of(root) if not name.startswith("manifests")][::17][:4]
    for name, damage in zip(names, DAMAGE.values(), strict=True):
        damage(root / name)
    assert sorted(verify_index(root).damaged) == names


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.update(format_version=3), "format version 3"),
        (lambda stored: stored.update(features=["holograms"]), "'holograms'"),
    ],
)
def test_an_unknown_version_or_feature_is_refused(root, edit, message):
    edit_manifest(root, edit)
    with pytest.raises(InvalidArgument, match=f"{message}.*upgrade latefleet"):
        Index.open(root)


def test_additions_that_need_no_feature_are_accepted(root):
    edit_manifest(root, lambda stored: stored.update(note="new", search_defaults={"effort": 2}))
    assert Index.open(root).manifest.search_defaults == {"effort": 2}


def test_reading_a_moved_read_only_index_changes_nothing_in_it(root):
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_ctime_ns for path in paths]
    assert read_back(Index.open(root))[0] == numbered(len(LENGTHS))
    assert [path.stat().st_ctime_ns for path in paths] == before


def test_what_is_not_an_index_is_named(tmp_path):
    (tmp_path / "file").touch()
    for location in (tmp_path, tmp_path / "absent", tmp_path / "file"):
        with pytest.raises(InvalidArgument, match="there is no index at"):
            Index.open(location)
    with pytest.raises(InvalidArgument, match="URL"):
        Index.open("ftp://server/index")


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """The files that were hashed, when even small, new files are remembered."""
    monkeypatch.setattr(checksums.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(checksums, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(checksums, "SETTLED_NS", 0)
    paths, check = [], checksums.check_content
    monkeypatch.setattr(checksums, "check_content", lambda *a: (paths.append(a[0]), check(*a)))
    return paths


def test_a_node_hashes_a_file_once_until_it_is_touched(root, hashed):
    read_back(Index.open(root))
    assert len(hashed) == len(files_of(root)) - 1
    hashed.clear()
    read_back(Index.open(root))
    assert hashed == []
    path = next(root.glob("segments/*/residuals/c/0/0"))
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DamagedIndex, match="residuals"):
        read_back(Index.open(root))


def test_an_unusable_cache_folder_is_no_error(root, hashed, tmp_path):
    (tmp_path / "cache").touch()
    assert read_back(Index.open(root))[0] == numbered(len(LENGTHS))


@given(st.integers(1, 20))
def test_shards_get_every_document_once_and_nearly_equal_vectors(original, shards):
    index = Index.open(original)
    layout = split(index, shards)
    assert len(layout) == shards
    ranges = [(index.segment(each.segment), each) for shard in layout for each in shard]
    ids = [name for segment, each in ranges for name in segment.ids(each.start, each.stop)]
    assert ids == [document.id for document in numbered(len(LENGTHS))]
    vectors = 0
    for number, shard in enumerate(layout, 1):
        for each in shard:
            offsets = index.offsets(each.segment)
            vectors += offsets[each.stop] - offsets[each.start]
        assert abs(vectors - number * sum(LENGTHS) / shards) <= max(LENGTHS) / 2


def test_opening_an_index_imports_nothing_heavy(original):
    program = (
        "import sys; from latefleet.index.reader import Index; Index.open(sys.argv[1]); "
        "print(sorted({'torch', 'ray', 'faiss', 'zarr', 'grpc'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, original]).strip() == b"[]"


def test_more_arrays_than_the_soft_limit_of_open_files_are_mapped(tmp_path):
    write_index(tmp_path, numbered(20), unit_vectors([2] * 20), segment_documents=1)
    program = (
        "import resource, sys; from latefleet.index.reader import Index;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, int(sys.argv[2])));"
        "index = Index.open(sys.argv[1]);"
        "print(sum(index.segment(each.name).vectors for each in index.manifest.segments))"
    )
    enough, too_few = (
        subprocess.run([sys.executable, "-c", program, tmp_path, hard], capture_output=True)
        for hard in ("1024", "64")
    )
    assert enough.stdout == b"40\n"
    assert b"ulimit -n" in too_few.stderr
