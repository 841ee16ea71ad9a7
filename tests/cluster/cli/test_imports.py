import subprocess
import sys


def test_a_command_loads_no_other():
    program = (
        "import sys, typer.main, cluster.cli; "
        "typer.main.get_command(cluster.cli.app).commands['search']; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "cluster.cli.searching.search" in loaded
    assert not loaded & {"cluster.cli.indexing", "cluster.cli.serving", "cluster.cli.documents"}
