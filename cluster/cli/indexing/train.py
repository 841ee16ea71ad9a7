"""`latefleet train`"""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from cluster.cli import options
from cluster.cli.messages import interruptible
from cluster.cli.terminal import print_json, print_table
from cluster.training.settings import Recipe, Resources
from latefleet.api.errors import InvalidArgument

_RECIPE, _RESOURCES = Recipe(), Resources()


def train(
    base: Annotated[
        str, Option(help="A ColBERT checkpoint or a plain encoder: a hub name or folder.")
    ],
    out: Annotated[str, Option(help="The folder to write the model to.")],
    corpus: Annotated[
        list[Path] | None, Option(help="Documents, as `build` reads them. May be repeated.")
    ] = None,
    queries: Annotated[Path | None, Option(help="Query texts. Only judged ones are used.")] = None,
    qrels: Annotated[Path | None, Option(help="Judgments. A score above 0 is relevant.")] = None,
    teacher: Annotated[
        str | None, Option(help="A cross-encoder to distil. Without one, it trains on triples.")
    ] = None,
    steps: Annotated[
        int | None,
        Option(help="By default, one pass over the examples. 0 saves the starting model."),
    ] = None,
    batch_size: Annotated[
        int, Option(help="Examples in a step, over all workers.")
    ] = _RECIPE.batch_size,
    negatives: Annotated[int, Option(help="Hard negatives in an example.")] = _RECIPE.negatives,
    negatives_index: Annotated[
        str | None, Option(help="Mine this index of the corpus. If absent, it is built and kept.")
    ] = None,
    learning_rate: Annotated[float, Option(help="At its peak.")] = _RECIPE.learning_rate,
    temperature: Annotated[
        float, Option(help="MaxSim scores are divided by it.")
    ] = _RECIPE.temperature,
    truncate: Annotated[
        int | None,
        Option(help="Tokens read of a document. By default, PyLate's document_length, or 300."),
    ] = None,
    dim: Annotated[
        int | None, Option(help="Of the vectors, for a plain encoder. By default 128.")
    ] = None,
    validation_queries: Annotated[
        int | None, Option(help="Queries held out. By default a tenth, and at most 200.")
    ] = None,
    seed: Annotated[int, Option(help="Fixes the split, the negatives and the order.")] = 0,
    workers: Annotated[
        int | None, Option(help="Processes. By default one for each free GPU, or one on CPUs.")
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto uses Ray's free GPUs.")
    ] = "auto",
    precision: Annotated[
        Literal["auto", "bf16", "fp32"], Option(help="auto uses bf16 where the hardware has it.")
    ] = "auto",
    checkpoint_seconds: Annotated[
        float, Option(help="How often to save what a killed run resumes from.")
    ] = _RESOURCES.checkpoint_seconds,
    ray_address: Annotated[
        str | None, Option(help="Train on this Ray cluster instead of a private one.")
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace a trained model, or an unfinished run that differs."),
    ] = False,
    json: options.Json = False,
) -> None:
    """Train a model. Run again after an interruption, it resumes."""
    recipe = Recipe(
        steps=steps,
        batch_size=batch_size,
        negatives=negatives,
        learning_rate=learning_rate,
        temperature=temperature,
        truncate=truncate,
        dim=dim,
        validation_queries=validation_queries,
        seed=seed,
    )
    resources = Resources(workers, device, precision, ray_address, checkpoint_seconds)
    if steps != 0 and not (corpus and queries and qrels):
        raise InvalidArgument("training needs --corpus, --queries and --qrels, unless --steps is 0")
    if steps != 0 and find_spec("pandas") is None:  # what Ray Train needs beyond Ray
        raise InvalidArgument("training needs the extra `train`: pip install '.[train]' in a clone")
    with interruptible():
        from cluster.training.driver import train_model
        from cluster.training.judgments import TrainingData

        data = None
        if corpus and queries and qrels:
            data = TrainingData(corpus, queries, qrels, negatives_index)
        report = train_model(
            base,
            out,
            data,
            teacher=teacher,
            recipe=recipe,
            resources=resources,
            overwrite=overwrite,
        )
    if json:
        print_json(asdict(report))
        return
    rows = [("model", report.model), ("steps", f"{report.steps:,}")]
    rows.append(("examples", f"{report.examples:,}"))
    if report.validation:
        first, last = (report.validation[end]["nDCG@10"] for end in (0, -1))
        rows.append(("validation nDCG@10", f"{last:.3f}, from {first:.3f} at step 0"))
    print_table([*rows, ("seconds", f"{report.seconds:.1f}")])
