"""Pins a checkpoint (records its revision and hash in an EncoderSpec), and finds it again."""

import os
from pathlib import Path

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.colbert_ai import PROJECTION, ColbertAiCheckpoint
from latefleet.encoder.files import Checkpoint, ModelFiles
from latefleet.encoder.pylate import PylateCheckpoint, is_pylate
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec

TRUST_VARIABLE = "LATEFLEET_TRUST_REMOTE_CODE"
_FORMATS = {kind.FORMAT: kind for kind in (ColbertAiCheckpoint, PylateCheckpoint)}


def resolve(name_or_folder: str | Path = DEFAULT_MODEL) -> EncoderSpec:
    """Pins a folder, a hub name or `name@revision` as it is now."""
    files = ModelFiles.find(str(name_or_folder))
    if (spec := pin(files)) is None:
        raise InvalidArgument(
            f"model {files.name!r} has no projection weights ({PROJECTION}, or PyLate's Dense "
            f"module), so it is not a trained ColBERT checkpoint; use one such as {DEFAULT_MODEL}, "
            "or make one from it with `latefleet train`"
        )
    return spec


def pin(files: ModelFiles) -> EncoderSpec | None:
    """None if the model has no ColBERT projection."""
    checkpoint: Checkpoint = ColbertAiCheckpoint(files.name, files.revision, files.folder)
    if PROJECTION not in checkpoint.weights:
        if not is_pylate(files):
            return None
        checkpoint = PylateCheckpoint(files.name, files.revision, files.folder)
    if checkpoint.has_code():
        check_trusted(checkpoint)
    return EncoderSpec(
        name=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint(),
        dim=len(checkpoint.projection().weight),
        max_tokens=checkpoint.max_tokens(),
        format=checkpoint.FORMAT,
        remote_code=checkpoint.has_code(),
        **checkpoint.conventions(),
    )


def locate(spec: EncoderSpec, model: str | Path | None = None) -> Checkpoint:
    """The pinned checkpoint, at its recorded location or at `model`. Its hash must match."""
    if model is None or str(model) == spec.name:
        model = f"{spec.name}@{spec.revision}" if spec.revision else spec.name
    if spec.format not in _FORMATS:
        raise InvalidArgument(
            f"the index's model has the format {spec.format!r}; upgrade latefleet"
        )
    checkpoint = _FORMATS[spec.format].find(str(model))
    if checkpoint.fingerprint() != spec.fingerprint:
        revision = f" at revision {spec.revision}" if spec.revision else " as it was then"
        raise InvalidArgument(
            f"model {str(model)!r} is not the one this index was built with ({spec.name}"
            f"{revision}): its weights, configuration or tokenizer differ; "
            "give that model, or build the index again"
        )
    return checkpoint


def check_trusted(files: ModelFiles) -> None:
    """Consent comes from the environment, never from an index, which a stranger may have made."""
    if os.environ.get(TRUST_VARIABLE) != "1":
        raise InvalidArgument(
            f"model {files.name!r} needs Python code of its own (auto_map in config.json); if you "
            f"trust it, set {TRUST_VARIABLE}=1 wherever the model is loaded"
        )
