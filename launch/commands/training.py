"""The commands that train on this machine."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from longtail.common.terminal import show, show_json, show_table
from longtail.launch.commands.options import (
    AsJson,
    Cache,
    CacheGb,
    Data,
    Overrides,
    Preset,
    RecipeName,
    RunOut,
    ScoredSplit,
    Seeds,
    Sets,
    Table,
    Vary,
    Words,
    Zero,
    with_cache_gb,
)
from longtail.launch.commands.output import show_comparison, show_finished
from longtail.launch.signals import interruptible

ProcessCount = Annotated[
    str | None, Option("--processes", metavar="N|all", help="One for each GPU to use; without GPUs, CPU processes.")
]


def demo(out: Annotated[Path, Option(help="Where to put its set and runs.")] = Path("longtail-demo")) -> None:
    """Shard a small real set and train it four ways, on two processes."""
    from longtail.launch.demo import run_demo

    with interruptible() as stop:
        run_demo(out, stop)


def train(
    recipe: RecipeName,
    data: Data,
    out: RunOut,
    overrides: Overrides = None,
    preset: Preset = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    processes: ProcessCount = None,
    zero: Zero = None,
) -> None:
    """Train a recipe through all its stages. The same command continues an unfinished run."""
    from longtail import runs

    with interruptible() as stop:
        shared: dict[str, Any] = {"preset": preset, "cache": cache, "processes": processes, "zero": zero, "stop": stop}
        run = runs.train(recipe, *with_cache_gb(overrides, cache_gb), data=data, out=out, **shared)
    if run.finished:
        show_finished(out)


def compare(
    data: Sets,
    out: Annotated[Path, Option(help="The comparison's folder. The same command continues it.")],
    words: Words = None,
    seeds: Seeds = 1,
    table: Table = None,
    vary: Vary = None,
    split: ScoredSplit = None,
    parallel: Annotated[int, Option(min=1, help="Runs at a time, each on its own GPU or share of the cores.")] = 1,
    preset: Preset = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    processes: ProcessCount = None,
    zero: Zero = None,
) -> None:
    """Train recipes times seeds into one table. Epochs that they have in common are trained once."""
    from longtail import runs

    with interruptible() as stop:
        shared: dict[str, Any] = {"preset": preset, "cache": cache, "processes": processes, "zero": zero, "stop": stop}
        found = runs.compare(
            *with_cache_gb(words, cache_gb),
            data=data,
            out=out,
            seeds=seeds,
            table=table,
            vary=vary or (),
            split=split,
            parallel=parallel,
            **shared,
        )
    if found:
        show_comparison(found, out)


def recipes(
    name: Annotated[str | None, Argument(help="Show this recipe's file.")] = None, as_json: AsJson = False
) -> None:
    """List the built-in recipes, or show one."""
    from longtail.trainer.config.recipe.documents import built_in, lineage, recipe_descriptions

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


COMMANDS = {"demo": demo, "recipes": recipes, "train": train, "compare": compare}
