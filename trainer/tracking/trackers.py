"""Sending a run's settings, epochs, steps and final scores to TensorBoard, Weights & Biases or MLflow."""

import json
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from longtail.common.urls import without_secrets
from longtail.trainer.config.settings.base import Settings

PROJECT = "longtail"


class Tracker(Protocol):
    """A connection to one run in a tracker. It resumes `run_id` if it can, and otherwise starts a new run."""

    run_id: str

    def __init__(self, folder: Path, settings: Settings, run_id: str | None) -> None: ...

    def log_epoch(self, epoch: int, values: dict[str, float]) -> None: ...

    def log_step(self, stage: str, step: int, values: dict[str, float]) -> None: ...

    def log_final(self, epoch: int, numbers: dict[str, float], words: dict[str, str]) -> None: ...

    def close(self, finished: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, settings: Settings, run_id: str | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        continues = run_id and (folder / "tensorboard").is_dir()
        self.run_id = run_id if run_id and continues else secrets.token_hex(8)
        # A new tracker run will be sent all epochs from the first, so purge any events already in the folder.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=None if continues else 0)
        self._writer.add_text("settings", "".join(f"    {key}: {value}\n" for key, value in settings.items()))

    def log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, epoch)
        self._writer.flush()

    def log_step(self, stage: str, step: int, values: dict[str, float]) -> None:
        self.log_epoch(step, _of_stage(stage, values))

    def log_final(self, epoch: int, numbers: dict[str, float], words: dict[str, str]) -> None:
        for key, text in words.items():
            self._writer.add_text(key, f"    {text}", epoch)
        self.log_epoch(epoch, numbers)

    def close(self, finished: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, settings: Settings, run_id: str | None) -> None:
        import wandb

        with _arguments_without_secrets():
            given = wandb.setup().settings  # These come from the WANDB_ variables and `wandb init`.
            self._run = wandb.init(
                project=given.project or PROJECT,
                name=given.run_name or folder.name,
                id=run_id or given.run_id or secrets.token_hex(8),
                resume=None if given.mode in ("offline", "dryrun", "disabled") else "allow",
                dir=os.environ.get("WANDB_DIR", folder),
                reinit="create_new",
            )
        self._run.config.update(settings, allow_val_change=True)
        self.run_id = self._run.id
        self._charted: set[str] = set()

    def log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        self._log(values, "epoch", epoch)

    def log_step(self, stage: str, step: int, values: dict[str, float]) -> None:
        self._log(_of_stage(stage, values), f"{stage}/step", step)

    def _log(self, values: dict[str, float], axis: str, position: int) -> None:
        """Log against a custom axis. W&B's own step can only increase, so it cannot count both epochs and steps."""
        for key in values.keys() - self._charted - {axis}:
            self._run.define_metric(key, step_metric=axis)
        self._charted |= values.keys()
        self._run.log(values | {axis: position})

    def log_final(self, epoch: int, numbers: dict[str, float], words: dict[str, str]) -> None:
        self._run.summary.update(numbers | words)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class MLflow:
    def __init__(self, folder: Path, settings: Settings, run_id: str | None) -> None:
        from mlflow import MlflowClient, MlflowException
        from mlflow.entities import Param, RunTag

        self._client, run = MlflowClient(), None
        if run_id := run_id or os.environ.get("MLFLOW_RUN_ID"):
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if run is None or run.info.lifecycle_stage != "active":
            tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
            run = self._client.create_run(self._experiment(), tags=tags, run_name=folder.name)
        self.run_id = run.info.run_id
        self._client.update_run(self.run_id, status="RUNNING")
        # MLflow does not allow a parameter to change, but a run may resume with a different `workers`, for example. So
        # a changed value is logged as a tag instead.
        values, known = {key: str(value) for key, value in settings.items()}, run.data.params
        self._client.log_batch(
            self.run_id,
            params=[Param(key, value) for key, value in values.items() if key not in known],
            tags=[RunTag(f"latest/{key}", value) for key, value in values.items() if known.get(key, value) != value],
        )

    def _experiment(self) -> str:
        from mlflow import MlflowException

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # The experiment exists. Another job may have just created it.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise

    def log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self.run_id, [Metric(key, value, now, epoch) for key, value in values.items()])

    def log_step(self, stage: str, step: int, values: dict[str, float]) -> None:
        self.log_epoch(step, _of_stage(stage, values))

    def log_final(self, epoch: int, numbers: dict[str, float], words: dict[str, str]) -> None:
        self.log_epoch(epoch, numbers)
        for key, text in words.items():
            self._client.set_tag(self.run_id, key, text)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.run_id, "FINISHED" if finished else "KILLED")


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def _of_stage(stage: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{stage}/{key}": value for key, value in values.items()}


@contextmanager
def _arguments_without_secrets() -> Iterator[None]:
    """Hide URL secrets in `sys.argv`, because W&B stores the command line and `--data` may be a signed URL."""
    given = sys.argv
    sys.argv = [without_secrets(word) for word in given]
    try:
        yield
    finally:
        sys.argv = given
