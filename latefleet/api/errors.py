"""Errors whose message names the cause and is fit to show to a user."""


class LatefleetError(Exception):
    """The base of every error that latefleet raises on purpose."""


class InvalidArgument(LatefleetError, ValueError):
    """A request, setting or input file is wrong. Retrying it unchanged fails again."""


class DamagedIndex(LatefleetError):
    """A stored file is missing, or differs from what its manifest records."""


class Unavailable(LatefleetError):
    """A server or one of its shards did not answer. Retrying may succeed."""


class DeadlineExceeded(LatefleetError, TimeoutError):
    """The caller's timeout passed before the answer was ready."""


class Overloaded(LatefleetError):
    """The server has more requests than it can take. Retrying after a pause may succeed."""


class Unauthenticated(LatefleetError):
    """The server needs a token, and got none that it knows."""


class PermissionDenied(LatefleetError):
    """The token's role does not cover the call."""


class LayoutRefused(LatefleetError):
    """The requested shards and replicas cannot be served. The previous layout keeps serving."""
