"""The blocking and asyncio clients of a running cluster."""
