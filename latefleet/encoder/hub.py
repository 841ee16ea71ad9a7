"""Finds a checkpoint's files in the Hugging Face cache, downloading only what is not there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from latefleet.api.errors import InvalidArgument, Unavailable

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
SPECIAL_TOKENS = "tokenizer_config.json"
CONVENTIONS = "artifact.metadata"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


class Offline(Unavailable):
    """The hub gave no answer at all, or may not be asked."""


def snapshot(name: str, revision: str | None) -> Path:
    """The cache folder of a hub model, with its configuration and tokenizer.

    The folder's name is the commit hash.
    """
    with _explaining_errors(name):
        return _cached(name, revision) or _download(name, revision)


def fetch(name: str, commit: str, file: str) -> bool:
    """Brings one more file into a snapshot. False if the model has no such file."""
    with _explaining_errors(name):
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(name, file, revision=commit)
        return _fetch(name, commit, file) if known is None else isinstance(known, str)


def commit(name: str, file: str) -> str:
    """The commit at which a repository's file is cached, after downloading it if it is not."""
    with _explaining_errors(name):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, file)
        path = cached if isinstance(cached, str) else hf_hub_download(name, file)
        return Path(path).parents[file.count("/")].name


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    # The library reads this when it is first imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors

    try:
        yield
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ) as error:
        raise InvalidArgument(
            f"model {name!r} is neither a folder nor a hub model that can be read; check the "
            "name and revision, and set HF_TOKEN if it is private"
        ) from error
    except OSError as error:
        answered = isinstance(error.__cause__ or error, errors.HfHubHTTPError)
        is_offline = isinstance(error, errors.LocalEntryNotFoundError) and not answered
        raise (Offline if is_offline else Unavailable)(
            f"model {name!r} is not wholly cached and could not be downloaded "
            f"({error.__cause__ or error}); check its name, its revision and the connection, "
            "or give a folder that holds the model"
        ) from error


def _cached(name: str, revision: str | None) -> Path | None:
    """The cached folder, or None if it may be incomplete.

    Other programs cache only the files that they read, so a missing file proves nothing by itself.
    """
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache(name, CONFIG, revision=revision), str):
        return None
    folder = Path(path).parent
    return (
        folder if all((folder / file).is_file() for file in (TOKENIZER, SPECIAL_TOKENS)) else None
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    for file in (TOKENIZER, SPECIAL_TOKENS):
        _fetch(name, folder.name, file)
    return folder


def _fetch(name: str, commit: str, file: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, file, revision=commit)
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.LocalEntryNotFoundError as error:
        # A mirror answers for an absent file with a bare 404, which arrives as the cause.
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            _note_absent(name, commit, file)
            return False
        raise
    return True


def _note_absent(name: str, commit: str, file: str) -> None:
    """As the library does when the hub itself says so, which spares asking again."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError):  # the cache may be read-only
        (note := repository / ".no_exist" / commit / file).parent.mkdir(parents=True, exist_ok=True)
        note.touch()
