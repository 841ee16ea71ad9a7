"""Finds a checkpoint's files in the Hugging Face cache, downloading only what is not there."""

import os
from functools import partial
from pathlib import Path

from latefleet.errors import InvalidArgument, Unavailable

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
SPECIAL_TOKENS = "tokenizer_config.json"
CONVENTIONS = "artifact.metadata"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def snapshot(name: str, revision: str | None, needs_conventions: bool) -> Path:
    """The cache folder of a hub model. Its last component is the commit."""
    # The library reads this when it is first imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors

    try:
        return _cached(name, revision, needs_conventions) or _download(name, revision)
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


def _cached(name: str, revision: str | None, needs_conventions: bool) -> Path | None:
    """Other programs fill this cache with only the files that they read.

    So a file that is not there counts as absent from the model only if the hub has said so.
    """
    from huggingface_hub import try_to_load_from_cache

    look_up = partial(try_to_load_from_cache, name, revision=revision)
    if needs_conventions and look_up(CONVENTIONS) is None:
        return None
    for weights in WEIGHTS:
        if (path := look_up(weights)) is None:
            return None
        if isinstance(path, str):
            folder = Path(path).parent
            whole = all((folder / file).is_file() for file in (CONFIG, TOKENIZER, SPECIAL_TOKENS))
            return folder if whole else None
    return None


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent

    def fetch(file: str) -> bool:
        try:
            hf_hub_download(name, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            return False
        except errors.LocalEntryNotFoundError as error:
            # A mirror answers for an absent file with a bare 404, which arrives as the cause.
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return False
            raise
        return True

    for file in (TOKENIZER, SPECIAL_TOKENS, CONVENTIONS):
        fetch(file)
    # The weights come last, because their presence marks a complete download.
    any(fetch(file) for file in WEIGHTS)
    return folder
