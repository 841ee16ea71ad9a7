"""Finds a checkpoint's files in the Hugging Face cache, downloading only what is not there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from latefleet.api.errors import InvalidArgument, Unavailable

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
SPECIAL_TOKENS = "tokenizer_config.json"
CONVENTIONS = "artifact.metadata"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def snapshot(name: str, revision: str | None) -> Path:
    """The cache folder of a hub model, with the files that every format has.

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
        raise Unavailable(
            f"model {name!r} is not wholly cached and could not be downloaded "
            f"({error.__cause__ or error}); check its name, its revision and the connection, "
            "or give a folder that holds the model"
        ) from error


def _cached(name: str, revision: str | None) -> Path | None:
    """The cached folder, or None if it may be incomplete.

    Other programs cache only the files that they read, so a missing file proves nothing by itself.
    """
    from huggingface_hub import try_to_load_from_cache

    look_up = partial(try_to_load_from_cache, name, revision=revision)
    for weights in WEIGHTS:
        if (path := look_up(weights)) is None:
            return None
        if isinstance(path, str):
            folder = Path(path).parent
            whole = all((folder / file).is_file() for file in (CONFIG, TOKENIZER, SPECIAL_TOKENS))
            return folder if whole else None
    return None


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    for file in (TOKENIZER, SPECIAL_TOKENS):
        _fetch(name, folder.name, file)
    # The weights come last, because their presence marks a complete download.
    any(_fetch(name, folder.name, file) for file in WEIGHTS)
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
            return False
        raise
    return True
