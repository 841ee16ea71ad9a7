"""What operators see of a coordinator: logs, metrics and spans."""
