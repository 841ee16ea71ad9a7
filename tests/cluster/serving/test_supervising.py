import pytest
from typer.testing import CliRunner

from cluster.cli import app
from latefleet import InvalidArgument


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--take-over", "--take-over needs --ray-address"),
        ("--take-over --detach --ray-address auto", "leave out --detach"),
        ("--health 127.0.0.1:0", "--health needs a port of its own"),
        ("--coordinator-resource front --ray-address auto", "--listen 0.0.0.0:PORT"),
    ],
)
def test_flags_for_a_supervisor_are_checked_before_anything_starts(tmp_path, flags, cause):
    arguments = ["serve", str(tmp_path), "--listen", "127.0.0.1:0", *flags.split()]
    with pytest.raises(InvalidArgument, match=cause):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
