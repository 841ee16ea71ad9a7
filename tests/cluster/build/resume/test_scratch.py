import os
import subprocess
import sys
import tempfile

from cluster.build.resume.workfolder import WorkFolder
from tests.support.builds import build

KILLED_WORKER = """
import os, types
from cluster.build.resume.workfolder import WorkFolder
with WorkFolder(types.SimpleNamespace(is_local=False), "work").staging() as folder:
    (folder / "codes").write_bytes(b"half")
    os._exit(0)
"""


class Bucket:
    is_local = False


def test_what_killed_workers_staged_goes_and_what_live_ones_did_stays(
    tmp_path, monkeypatch, folder, root
):
    def kill_a_worker():
        environment = os.environ | {"TMPDIR": str(temporary)}
        subprocess.run([sys.executable, "-c", KILLED_WORKER], env=environment, check=True)
        assert len(list(temporary.glob("*/codes"))) == 1

    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    work = WorkFolder(Bucket(), "work")
    with work.staging() as live:
        kill_a_worker()
        with work.staging() as other:
            assert set(temporary.iterdir()) == {live, other}
    kill_a_worker()
    build([folder], root)
    assert not list(temporary.iterdir())
