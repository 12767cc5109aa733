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
from longtail.launch.local import Processes, compare_here, process_count, processes_for_run, train_here
from longtail.launch.options import Count, Gigabytes, ZeroStage, checked, with_cache_gb
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.compare.study import plan_study
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.components import Component
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.job import Job, as_overrides

if TYPE_CHECKING:
    from longtail.launch.dry_run import RunPlan
    from longtail.trainer.compare.folder import Table

# Runs in two threads would share torch's global random generator, so neither would be reproducible.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Run:
    """A training run. It can be passed wherever a run's folder is expected.

    Attributes:
        folder: The run's folder.
        finished: False if the run was stopped early. Calling `train` again with the same arguments resumes it.
        plan: With `dry_run`, what the run would do and cost. Print it to see what `--dry-run` shows.
    """

    folder: Path
    finished: bool = True
    plan: "RunPlan | None" = None

    @property
    def results(self) -> dict[str, Any]:
        """The contents of `results.json`, such as `top1`, `tail` and `per_class`."""
        return dict(read_results(self.folder))

    def __fspath__(self) -> str:
        return str(self.folder)


@checked
def train(
    recipe: AnyPath,
    *overrides: str,
    data: AnyPath | ShardSet,
    out: AnyPath,
    preset: AnyPath | None = None,
    cache: AnyPath | None = None,
    cache_gb: Gigabytes | None = None,
    processes: Processes = None,
    zero: ZeroStage | None = None,
    fork: AnyPath | None = None,
    dry_run: bool = False,
    stop: StopRequests | None = None,
    **settings: Any,
) -> Run:
    """Train a recipe through all its stages. Running it again continues an unfinished run.

    Args:
        recipe: A name from `longtail recipes`, or a YAML file.
        overrides: Settings that override the recipe's, such as epochs=20 or stages.0.loss=focal.
        data: A shard set's folder or URL. In Python, it may also be what `shard` returned.
        out: The run's folder. Creating the file STOP in it makes the run save a checkpoint and stop.
        preset: The name or file of a preset, which holds the settings for a kind of data. Default: a published data
            set's own preset, or else cifar, thumbnails or photos, according to the image size.
        cache: Copy the shard set to this local folder first.
        cache_gb: The most gigabytes of the data set to copy to a node's disk. The remaining images are read from the
            original location. Default: as many as fit.
        processes: The number of ranks to launch, each on one GPU if there are any. "all" launches one for each GPU.
            Default: 1, or the tasks that srun has started.
        zero: Use DeepSpeed with this ZeRO stage, 1 or 2.
        fork: Start a new run from another run's latest checkpoint, or from a checkpoint file. Give the original run's
            recipe and settings, plus changes such as lr, optimizer.clip_norm or epochs. The original run is not
            modified.
        dry_run: Check everything and give the stages, steps, disk and estimated GPU-hours, without training.
        stop: A `StopRequests` through which the run can be told to stop. The command line passes signals to it.
        settings: Any key of a recipe, such as `epochs=5` or `stages={"train": {"loss": MyLoss(margin=2)}}`. A
            component may be a class or an instance. `model` may be a `torch.nn.Module` that maps normalised images
            (batch × 3 × size × size) to features (batch × width), or a function that builds one.

    Returns:
        The run.

    Raises:
        UserError: For a mistake in the settings or the data, or if `out` holds another run.
    """
    out = local_path(out)
    recipe, preset = path_or_url(recipe, "recipe"), _text(preset, "preset")
    words, source = with_cache_gb(overrides, cache_gb), None if fork is None else local_path(fork, "--fork")
    job = Job(recipe, set_location(data), preset, _path(cache), words, _plain(settings), source)
    with _exclusively():
        if dry_run:
            from longtail.launch.dry_run import plan_job

            return Run(out, finished=False, plan=plan_job(job, out, process_count(processes), zero))
        return Run(out, train_here(job, out, processes_for_run(processes), zero, stop or StopRequests()))


@checked
def compare(
    *recipes: AnyPath,
    data: AnyPath | ShardSet | Sequence[AnyPath | ShardSet],
    out: AnyPath,
    seeds: Count = 1,
    table: AnyPath | None = None,
    vary: Mapping[str, Sequence[Any]] | Sequence[str] = (),
    split: str | None = None,
    parallel: Count = 1,
    preset: AnyPath | None = None,
    cache: AnyPath | None = None,
    cache_gb: Gigabytes | None = None,
    processes: Processes = None,
    zero: ZeroStage | None = None,
    stop: StopRequests | None = None,
    **settings: Any,
) -> "Table | None":
    """Train several recipes and seeds into one table. Epochs that they have in common are trained once.

    Args:
        recipes: Names from `longtail recipes` or YAML files, and overrides such as epochs=20.
        data: A shard set's folder or URL. Give several to get a column for each.
        out: The comparison's folder, for the tables and the runs. Running again continues it.
        seeds: The number of runs of each recipe. Their seeds count up from the setting `seed`.
        table: A predefined list of recipes: bag-of-tricks, graded-distillation or a YAML file.
        vary: Add a row for each value of a setting, written as lr=0.1,0.01. May be repeated. In Python, give a list
            of these, or a dictionary such as `{"lr": [0.1, 0.01]}`.
        split: The split to score. Use val when choosing settings. Default: test, or else val.
        parallel: How many runs train at a time, each on its own GPU or share of the cores.
        preset, cache, cache_gb, processes, zero, stop, settings: As for `train`.

    Returns:
        The table, or None if the comparison was stopped. Each of its `rows` has a `title`, the `runs` that finished
        (results by folder), their `mean(key)`, and the `failures` of the others. With several sets, its `sets` hold
        such a table for each, by name.

    Raises:
        UserError: If no recipe can run, or if `out` holds something other than a comparison.
    """
    out = local_path(out)
    if isinstance(vary, Mapping):
        vary = [_as_axis(key, values) for key, values in vary.items()]
    values = _plain(settings | ({"scored_split": split} if split else {}))
    words = [*(path_or_url(recipe, "recipe") for recipe in recipes), *as_overrides(values)]
    study = plan_study(with_cache_gb(words, cache_gb), _text(table, "table"), vary, seeds, _text(preset, "preset"))
    if parallel > 1 and (processes not in (None, 1, "1") or zero):
        raise UserError("--parallel gives each run one process. Leave out --processes and --zero, or --parallel.")
    sets, stop = _set_locations(data), stop or StopRequests()
    with _exclusively():
        ranks = 1 if parallel > 1 else process_count(processes)
        return compare_here(study, sets, _path(cache), out, ranks, zero, stop, parallel)


def _set_locations(data: object) -> list[str]:
    if isinstance(data, list | tuple) and data and all(isinstance(one, str | os.PathLike | ShardSet) for one in data):
        return [set_location(one) for one in data]
    return [set_location(data)]


@contextmanager
def _exclusively() -> Iterator[None]:
    """Run one training at a time, with gradients enabled, and restore the caller's random state afterwards."""
    import torch

    with _one_at_a_time, torch.random.fork_rng(devices=[]), torch.enable_grad():
        yield


def _as_axis(key: str, values: Sequence[Any]) -> str:
    texts = [json.dumps(_plain(value), ensure_ascii=False) for value in values]
    if len(set(texts)) < len(texts):
        raise UserError(f"Two values of {key} in vary cannot be told apart. Give each a function of its own.")
    return f"{key}={','.join(texts)}"


def _plain(value: Any) -> Any:
    """Convert a setting to what a recipe file could hold. Classes, functions and modules become names."""
    from torch import nn

    from longtail.trainer.model.user_backbone import add_module

    if hasattr(value, "tolist"):  # This covers NumPy's numbers and arrays.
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
