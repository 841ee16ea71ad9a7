"""Pins a checkpoint (records its revision and hash in an EncoderSpec), and finds it again."""

import os
from dataclasses import replace
from pathlib import Path

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.colbert_ai import PROJECTION, ColbertAiCheckpoint
from latefleet.encoder.files import Checkpoint, ModelFiles
from latefleet.encoder.modules.multi_vector import MultiVectorCheckpoint, is_multi_vector
from latefleet.encoder.modules.pylate import PylateCheckpoint, is_pylate
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec

TRUST_VARIABLE = "LATEFLEET_TRUST_REMOTE_CODE"
_FORMATS = {
    kind.FORMAT: kind for kind in (ColbertAiCheckpoint, PylateCheckpoint, MultiVectorCheckpoint)
}


def resolve(name_or_folder: str | Path = DEFAULT_MODEL) -> EncoderSpec:
    """Pins a folder, a hub name or `name@revision` as it is now."""
    files = ModelFiles.find(str(name_or_folder))
    if (spec := pin(files)) is None:
        raise InvalidArgument(
            f"model {files.name!r} has no projection weights ({PROJECTION}, or a Dense "
            f"module), so it is not a trained ColBERT checkpoint; use one such as {DEFAULT_MODEL}, "
            "or make one from it with `latefleet train`"
        )
    return spec


def pin(files: ModelFiles) -> EncoderSpec | None:
    """None if the model has no ColBERT projection."""
    files.check_language()
    kind: type[Checkpoint]
    if PROJECTION in files.weights:
        kind = ColbertAiCheckpoint
    elif is_multi_vector(files):
        kind = MultiVectorCheckpoint
    elif is_pylate(files):
        kind = PylateCheckpoint
    else:
        return None
    order = _preferring(files.weights_path.name)
    checkpoint = kind(files.name, files.revision, files.folder, weight_files=order)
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
        language=files.language,
        code_revision=checkpoint.pin_code() if checkpoint.has_code() else None,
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
    found = _FORMATS[spec.format].find(str(model))
    found = replace(found, language=spec.language, code_revision=spec.code_revision)
    # A hub model may have its weights in both forms, of which the index pinned one.
    forms = sorted(hub.WEIGHTS, key=lambda name: not (found.folder / name).is_file())
    for form in forms if found.revision else forms[:1]:
        checkpoint = replace(found, weight_files=_preferring(form))
        if checkpoint.fingerprint() == spec.fingerprint:
            return checkpoint
    revision = f" at revision {spec.revision}" if spec.revision else " as it was then"
    raise InvalidArgument(
        f"model {str(model)!r} is not the one this index was built with ({spec.name}"
        f"{revision}): its weights, configuration or tokenizer differ; "
        "give that model, or build the index again"
    )


def check_trusted(files: ModelFiles) -> None:
    """Consent comes from the environment, never from an index, which a stranger may have made."""
    if os.environ.get(TRUST_VARIABLE) != "1":
        raise InvalidArgument(
            f"model {files.name!r} needs Python code of its own (auto_map in config.json); if you "
            f"trust it, set {TRUST_VARIABLE}=1 wherever the model is loaded"
        )


def _preferring(form: str) -> tuple[str, ...]:
    return tuple(sorted(hub.WEIGHTS, key=lambda name: name != form))
