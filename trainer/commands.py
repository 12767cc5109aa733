"""The commands that train a model or use one. None imports torch until it runs."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longtail.data_prep.commands import AsJson
from longtail.data_prep.errors import UserError
from longtail.data_prep.terminal import say, show, show_json, show_table
from longtail.trainer import job as jobs

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A name from `longtail recipes`, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as epochs=20.")]
Data = Annotated[str, Option(help="A shard set: a folder, or an HTTP or S3 URL.")]
RunOut = Annotated[Path, Option(help="The run's folder. The same command continues it.")]
Preset = Annotated[str | None, Option(help="Default: the named set's, cifar for tiny images, otherwise photos.")]
Cache = Annotated[Path | None, Option(help="Copy the set to this local folder first.")]
Run = Annotated[Path, Argument(help="A finished run's folder, or a model in safetensors.")]
Prior = Annotated[
    Literal["balanced", "train"] | None,
    Option(help="Assume all classes equally common, or as common as in training. Default: as the model was trained."),
]


def train(
    recipe: RecipeName, data: Data, out: RunOut, overrides: Overrides = None, preset: Preset = None, cache: Cache = None
) -> None:
    """Train a recipe, as one of the processes that `accelerate launch` started."""
    jobs.train(jobs.Job(recipe, data, preset, cache, tuple(overrides or ())), out)


def recipes(
    name: Annotated[str | None, Argument(help="Show this recipe's file.")] = None, as_json: AsJson = False
) -> None:
    """List the built-in recipes, or show one."""
    from longtail.trainer.config.documents import built_in, lineage, recipe_descriptions

    if name is None:
        descriptions = recipe_descriptions()
        if as_json:
            show_json([{"name": name, "description": text} for name, text in descriptions.items()])
        else:
            show_table(["recipe", ""], descriptions.items(), text_columns=2)
            show(f"\nPresets: {', '.join(built_in('preset'))}")
        return
    chain = lineage("recipe", name)
    if as_json:
        show_json([{"name": chain[-1][0].stem, "description": chain[-1][1].get("description", "")}])
    else:
        show("---\n".join(f"# {file.name}\n{file.read_text(encoding='utf-8')}" for file, _ in reversed(chain)).rstrip())


def evaluate(
    run: Run,
    data: Data,
    split: Annotated[str | None, Option(help="Default: test, or else val.")] = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Score a run on any set with its classes, matched by name."""
    from longtail.data_prep.staging import open_set
    from longtail.trainer.result.evaluate import evaluate_run
    from longtail.trainer.result.results import show_scores

    (show_json if as_json else show_scores)(evaluate_run(run, open_set(data, cache), split))


def predict(
    run: Run,
    paths: Annotated[list[Path], Argument(help="Images, and folders of them.")],
    top_k: Annotated[int, Option(min=1, help="Classes to give for each image.")] = 1,
    prior: Prior = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV only.")] = False,
) -> None:
    """Name the class of each image."""
    from longtail.trainer.result.predictor import Predictor
    from longtail.trainer.result.tables import to_csv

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


def report(
    runs: Annotated[list[Path], Argument(help="Finished runs.")],
    out: Annotated[Path | None, Option(help="A new HTML file that sets the runs side by side.")] = None,
) -> None:
    """Write each run's report.html again. Several runs are also shown as one table."""
    from longtail.trainer.result.comparison import Comparison, Row
    from longtail.trainer.result.report import write_report
    from longtail.trainer.result.results import read_results

    results = {run: read_results(run) for run in runs}
    if out and out.exists():
        raise UserError(f"{out} exists already. Give a new file as --out.")
    for run in runs:
        show(f"Report: {write_report(run, results[run])}")
    comparison = Comparison([Row(str(run), {run: results[run]}) for run in runs])
    if len(runs) > 1:
        comparison.show()
    if out:
        comparison.write_page(out)


def bench(
    recipe: RecipeName,
    data: Data,
    overrides: Overrides = None,
    preset: Preset = None,
    cache: Cache = None,
    only: Annotated[Literal["loader", "model"] | None, Option(help="Measure this alone.")] = None,
    seconds: Annotated[float, Option(min=0, help="For each measurement.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Measure the loader, the model and both together, and estimate the run's length."""
    from longtail.trainer.bench import bench_recipe

    checked, _ = jobs.Job(recipe, data, preset, cache, tuple(overrides or ())).checked(processes=1)
    say(f"Measuring {checked.config.recipe} with preset {checked.config.preset} on one process.")
    found = bench_recipe(checked, jobs.open_job_set(data, cache), only, seconds)
    if as_json:
        show_json(found)
        return
    rates = {part: found[f"{part.replace(' ', '_')}_images_per_s"] for part in ("loader", "model", "end to end")}
    show_table(
        [f"stage {found['stage']}", "images/s"], [(part, f"{rate:,.0f}") for part, rate in rates.items() if rate]
    )
    if found["limit"]:
        show("\n".join([f"The {found['limit']} is the limit.", *(f"  {advice}" for advice in found["advice"])]))
        show(f"The whole run would take about {timedelta(seconds=round(found['estimated_seconds']))} (h:mm:ss).")
