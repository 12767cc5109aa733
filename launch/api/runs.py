"""Training from Python."""

import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path, path_or_url
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import set_location
from longtail.launch.local import Processes, compare_here, compare_side_by_side, process_count, train_here
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.compare.study import plan_study
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.components import Component
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.job import Job, as_overrides

if TYPE_CHECKING:
    from longtail.trainer.compare.folder import Table

# Runs in two threads would draw from torch's one generator, and neither could be repeated.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Run:
    """A run's folder. It serves as a path wherever a run is wanted.

    Attributes:
        folder: Where it lies.
        finished: False if it was stopped; the same call then continues it.
    """

    folder: Path
    finished: bool = True

    @property
    def results(self) -> dict[str, Any]:
        """What `results.json` holds, such as `top1`, `tail` and `per_class`."""
        return dict(read_results(self.folder))

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    recipe: AnyPath,
    *overrides: str,
    data: AnyPath | ShardSet,
    out: AnyPath,
    preset: AnyPath | None = None,
    cache: AnyPath | None = None,
    processes: Processes = None,
    zero: int | None = None,
    stop: StopRequests | None = None,
    **settings: Any,
) -> Run:
    """Train a recipe through all its stages. The same call continues an unfinished run.

    Args:
        recipe: A name from `longtail recipes`, or a YAML file.
        overrides: Settings as on the command line, such as "stages.0.loss=focal".
        data: A shard set, or its folder or URL.
        out: The run's folder. Creating the file `STOP` in it makes the run save and return.
        preset: A preset's name or file. By default the one that suits the set.
        cache: A local folder to copy the set to first. The setting `cache_gb` limits what the copy takes.
        processes: How many to launch, or "all" for one on each GPU. By default this process trains.
        zero: Use DeepSpeed with this ZeRO stage, 1 or 2.
        stop: Further ways to stop, through which the command line passes signals.
        settings: Any key of a recipe, such as `epochs=5` or `stages={"train": {"loss": MyLoss(margin=2)}}`. A part
            may be a class or an instance. `model` may be a `torch.nn.Module` from normalised images
            (batch × 3 × size × size) to features (batch × width), or a function that builds one.

    Returns:
        The run.

    Raises:
        UserError: For a mistake in the settings or the data, or if `out` holds another run.
    """
    out = local_path(out)
    recipe, preset = path_or_url(recipe, "recipe"), _text(preset, "preset")
    job = Job(recipe, set_location(data), preset, _path(cache), overrides, _plain(settings))
    with _exclusively():
        return Run(out, train_here(job, out, process_count(processes), zero, stop or StopRequests()))


def compare(
    *recipes: AnyPath,
    data: AnyPath | ShardSet | Sequence[AnyPath | ShardSet],
    out: AnyPath,
    seeds: int = 1,
    table: AnyPath | None = None,
    vary: Mapping[str, Sequence[Any]] | Sequence[str] = (),
    split: str | None = None,
    parallel: int = 1,
    preset: AnyPath | None = None,
    cache: AnyPath | None = None,
    processes: Processes = None,
    zero: int | None = None,
    stop: StopRequests | None = None,
    **settings: Any,
) -> "Table | None":
    """Train recipes times seeds into one table. Epochs that they have in common are trained once.

    Args:
        recipes: Names or YAML files, among which may stand overrides such as "epochs=20".
        data: A shard set, or its folder or URL. A list of them gives a table with a column for each.
        out: The comparison's folder, which gets the tables and a run's folder for each recipe and seed.
        seeds: Runs of each recipe, counting up from `seed`.
        table: A list of recipes, by name or file.
        vary: A row for each value of each key, as `{"lr": [0.1, 0.01]}` or `["lr=0.1,0.01"]`.
        split: The split to score, such as "val" for choosing settings. By default test, or else val.
        parallel: How many runs train at a time, each on its own GPU or share of the cores.
        preset, cache, processes, zero, stop, settings: As for `train`.

    Returns:
        The table, or None if the comparison was stopped. Each of its `rows` has a `title`, the `runs` that finished
        (results by folder), their `mean(key)`, and the `failures` of the others. With several sets, its `sets` hold
        such a table for each, by name.

    Raises:
        UserError: If no recipe can run, or if `out` holds something else.
    """
    out = local_path(out)
    if isinstance(vary, Mapping):
        vary = [_as_axis(key, values) for key, values in vary.items()]
    values = _plain(settings | ({"scored_split": split} if split else {}))
    words = [*(path_or_url(recipe, "recipe") for recipe in recipes), *as_overrides(values)]
    study = plan_study(words, _text(table, "table"), vary, seeds, _text(preset, "preset"))
    if not isinstance(parallel, int) or parallel < 1:
        raise UserError(f"parallel takes a number from 1, not {parallel!r}.")
    if parallel > 1 and (processes not in (None, 1, "1") or zero):
        raise UserError("--parallel gives each run one process. Leave out --processes and --zero, or --parallel.")
    sets, stop = _set_locations(data), stop or StopRequests()
    with _exclusively():
        if parallel > 1:
            return compare_side_by_side(study, sets, _path(cache), out, parallel, stop)
        return compare_here(study, sets, _path(cache), out, process_count(processes), zero, stop)


def _set_locations(data: object) -> list[str]:
    if isinstance(data, list | tuple) and data and all(isinstance(one, str | os.PathLike | ShardSet) for one in data):
        return [set_location(one) for one in data]
    return [set_location(data)]


@contextmanager
def _exclusively() -> Iterator[None]:
    """The caller's own random state and gradient mode neither reach the run nor suffer from it."""
    import torch

    with _one_at_a_time, torch.random.fork_rng(devices=[]), torch.enable_grad():
        yield


def _as_axis(key: str, values: Sequence[Any]) -> str:
    texts = [json.dumps(_plain(value), ensure_ascii=False) for value in values]
    if len(set(texts)) < len(texts):
        raise UserError(f"Two values of {key} in vary cannot be told apart. Give each a function of its own.")
    return f"{key}={','.join(texts)}"


def _plain(value: Any) -> Any:
    """A value as a recipe file would hold it, with classes, functions and modules by name."""
    from torch import nn

    from longtail.trainer.model.user_backbone import add_module

    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Component):
        return value.model_dump(mode="json") | {"name": user_code.add_object(type(value))}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, nn.Module):
        return add_module(value)
    if callable(value):
        return user_code.add_object(value)
    raise UserError(f"A {type(value).__name__} cannot be a setting.")


def _text(path: AnyPath | None, name: str) -> str | None:
    return None if path is None else path_or_url(path, name)


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else local_path(path, "--cache")
