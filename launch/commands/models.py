"""The commands that put a trained model to work."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longtail.common.errors import UserError
from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.options import AsJson, Run

Prior = Annotated[
    Literal["balanced", "train"] | None,
    Option(help="Assume all classes equally common, or as common as in training. Default: as the model was trained."),
]


def predict(
    run: Run,
    paths: Annotated[list[Path], Argument(help="Images, and folders of them.")],
    top_k: Annotated[int, Option(min=1, help="Classes to give for each image.")] = 1,
    prior: Prior = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV only.")] = False,
) -> None:
    """Name the class of each image."""
    from longtail.trainer.report.tables import to_csv
    from longtail.trainer.result.predictor import Predictor

    if as_json and as_csv:
        raise UserError("Give --json or --csv, not both.")
    predictor = Predictor(run, prior)
    predictions, rejected = predictor.predict_all(paths, top_k)
    if as_json:
        show_json([prediction._asdict() for prediction in predictions])
    elif as_csv:
        print(to_csv(["path", "label", "probability", "prior"], predictions), end="")
    else:
        show_table(["path", "label", "probability"], [(*row[:2], f"{row.probability:.3f}") for row in predictions], 2)
        show(f"Prior: {predictor.prior}")
    if rejected:
        listing = "\n".join(f"  {reject.source}: {reject.reason}" for reject in rejected)
        raise UserError(f"{len(rejected):,} of the images could not be read:\n{listing}")


def export(
    run: Run,
    file_format: Annotated[Literal["onnx", "safetensors"], Option("--format")],
    out: Annotated[Path, Option(help="The file to write.")],
    prior: Prior = None,
) -> None:
    """Write the model as one plain classifier, with its class names and preprocessing."""
    from longtail.trainer.result.export import export_run

    say(f"Wrote {out}. Prior: {export_run(run, file_format, out, prior)}")


COMMANDS = {"predict": predict, "export": export}
