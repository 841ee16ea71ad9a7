"""`latefleet status`."""

from dataclasses import asdict

from cluster.cli import options
from cluster.cli.terminal import print_json, print_table
from cluster.target import target_status


def status(target: options.Target, json: options.Json = False) -> None:
    """Show an index's size and, for a running cluster, the state of each shard."""
    report = asdict(target_status(target))
    if json:
        print_json(report)
        return
    shards = report.pop("shards")
    report["model"] = report["model"] or "none: searched with vectors"
    print_table(
        (name, value if name == "model" else f"{value:,}") for name, value in report.items()
    )
    if shards:
        print()
        rows = [list({**shard, "pid": str(shard["pid"])}.values()) for shard in shards]
        print_table([list(shards[0]), *rows])
