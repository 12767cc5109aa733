"""The commands that train on this machine, and the list of recipes."""

from pathlib import Path

from longtail import runs
from longtail.common.files import local_path
from longtail.common.terminal import show, show_json, show_table
from longtail.launch.commands.generate import Call, command
from longtail.launch.commands.output import show_comparison, show_finished
from longtail.launch.options import with_cache_gb
from longtail.launch.signals import as_member, interruptible, is_main_process
from longtail.trainer.distributed.launchers import adopt_launcher, is_launched
from longtail.trainer.job import Job

RECIPE_ARGUMENTS = {"recipe": "RECIPE", "overrides": "[KEY=VALUE]..."}
COMPARISON_ARGUMENTS = {"recipes": "[RECIPE|KEY=VALUE]..."}
RECIPES_BY_PURPOSE = {
    "Train from scratch, as on iNaturalist or ImageNet-LT": ["bag-of-tricks", "graded-distillation", "sprint"],
    "Train on your own photos, from a pretrained network": ["finetune", "linear-probe"],
    "Make a small model for deployment": ["student"],
    "Compare with a baseline": ["ce", "balanced-softmax"],
}


@command()
def demo(*, out: Path = Path("longtail-demo")) -> None:
    """Shard a small data set of handwritten digits, and train four recipes on it with two processes.

    Args:
        out: The folder for the demo's set and runs.
    """
    from longtail.launch.demo import run_demo

    with interruptible() as stop:
        run_demo(out, stop)


@command(runs.train, arguments=RECIPE_ARGUMENTS, without=["stop"])
def train(call: Call) -> None:
    if call["processes"] is None:
        adopt_launcher()
    with as_member() if is_launched() else interruptible() as stop:
        run = call(stop=stop)
    if run.plan:
        show(str(run.plan))
    if run.finished and is_main_process():
        show_finished(run.folder)


@command(runs.compare, arguments=COMPARISON_ARGUMENTS, without=["stop"])
def compare(call: Call) -> None:
    with interruptible() as stop:
        table = call(stop=stop)
    if table:
        show_comparison(table, Path(call["out"]))


@command(arguments={"name": "[NAME]"})
def recipes(*, name: str | None = None, show_all: bool = False, as_json: bool = False) -> None:
    """List the main recipes by purpose, or show one.

    Args:
        name: Print this recipe's file, and the files that it extends.
        show_all: List every built-in recipe.
        as_json: List every built-in recipe, as JSON.
    """
    from longtail.trainer.config.recipe.documents import built_in, recipe_descriptions

    if name is not None:
        _show_recipe(name, as_json)
        return
    descriptions = recipe_descriptions()
    if as_json:
        show_json([{"name": name, "description": text} for name, text in descriptions.items()])
        return
    if show_all:
        show_table(["recipe", ""], descriptions.items(), text_columns=2)
    else:
        for purpose, names in RECIPES_BY_PURPOSE.items():
            show("\n".join([f"{purpose}:", *(f"  {name:<21}{descriptions[name]}" for name in names), ""]))
        show(f"`longtail recipes --all` lists all {len(descriptions)}.")
    show(f"\nPresets: {', '.join(built_in('preset'))}")


def _show_recipe(name: str, as_json: bool) -> None:
    from longtail.trainer.config.recipe.documents import lineage

    chain = lineage("recipe", name)
    if as_json:
        show_json([{"name": chain[-1][0].stem, "description": chain[-1][1].get("description", "")}])
    else:
        show("---\n".join(f"# {file.name}\n{file.read_text(encoding='utf-8')}" for file, _ in reversed(chain)).rstrip())


def job_of(train: Call) -> Job:
    """Build a `Job` from the command-line values of `longtail.train`, for commands that do not call `train` itself."""
    cache = None if train["cache"] is None else local_path(train["cache"], "--cache")
    fork = None if train["fork"] is None else local_path(train["fork"], "--fork")
    overrides = with_cache_gb(train["overrides"], train["cache_gb"])
    return Job(train["recipe"], train["data"], train["preset"], cache, overrides, fork=fork)
