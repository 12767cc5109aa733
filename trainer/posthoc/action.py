"""The base class of stages that do not train, and the context that they receive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import progress
from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.images.decode import RegularImage
from longtail.trainer.config.settings.components import Component
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import IMAGES_PER_PART, GeneratedImages
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.heads import Head
from longtail.trainer.model.network import Network
from longtail.trainer.plan.samplers import Pool


@dataclass(frozen=True, kw_only=True)
class ActionContext:
    """The inputs of an action, which is a stage that does not train.

    A "label" here is the index of a network output. It differs from the class id if some classes have no training
    images.

    Attributes:
        stage: The stage's name.
        config: The run's settings.
        folder: The run's folder.
        group: The process group, with this process's `device` and `rank`.
        shard_set: The set, with the run's own train and val splits.
        images: The training images, by row.
        pool: The `labels` of the training images, and the `counts` of images for each label.
        exact_rows: The rows whose label is a class. The others have a coarse label, and a stand-in in `pool`.
        class_ids: The set's class id for each label.
        class_names: The name for each label.
        is_warm_start: Whether the head was initialised from `start=RUN` at the start of this stage.
        batch_size: The batch size to use for forward passes.
        generated: Where to write new images.
        features: `features(network, rows=None)` returns the features of the training images, or only of `rows`, as a
            table that is divided among the ranks.
        random: `random(n)` returns a seeded generator. Each integer `n` gives a different one.
        say: Writes a line to the log.
        stop_if_asked: Ends the run here if it has been told to stop, as by a signal. Collective: call on all ranks.
    """

    stage: str
    config: Config
    folder: Path
    group: ProcessGroup
    shard_set: ShardSet
    images: Split
    pool: Pool
    exact_rows: np.ndarray
    class_ids: np.ndarray
    class_names: list[str]
    is_warm_start: bool
    batch_size: int
    generated: GeneratedImages
    features: Callable[..., FeatureTable]
    random: Callable[[int], np.random.Generator]
    say: Callable[[str], None]
    stop_if_asked: Callable[[], object]

    def generate(self, parts: int, images: Callable[[int], Iterable[tuple[RegularImage, int, str]]]) -> None:
        """Generate and store new images in chunks, skipping chunks already on disk. Collective: call on all ranks.

        Args:
            parts: The number of chunks, each of about `IMAGES_PER_PART` images. The ranks divide them.
            images: `images(n)` yields the images of chunk `n`, as (image, class id in the set, description of origin).
        """
        group, generated = self.group, self.generated
        missing = group.on_main(lambda: [number for number in range(parts) if not generated.has(number)])
        with progress(self.stage, len(missing) * IMAGES_PER_PART, visible=group.is_main) as advance:
            for start in range(0, len(missing), group.size):
                self.stop_if_asked()
                if start + group.rank < len(missing):
                    number = missing[start + group.rank]
                    generated.write(number, images(number))
                advance(group.size * IMAGES_PER_PART)
        self.stop_if_asked()  # This is also a barrier, so all ranks have written their last chunk.
        group.on_main(lambda: generated.complete(parts))


class Action(Component):
    """The base class of stages that change a network without training it. Subclass it and implement `run`.

    Class attributes:
        makes_images: Whether it writes new images to `context.generated`, for a later stage to train on.
        allows_coarse_labels: Whether it trusts the labels of `context.exact_rows` only.
        uses_features: Whether it only reads the backbone's features. Scoring then reuses the feature cache.
        must_be_last: Whether no stage may follow it.
    """

    makes_images: ClassVar[bool] = False
    allows_coarse_labels: ClassVar[bool] = False
    uses_features: ClassVar[bool] = False
    must_be_last: ClassVar[bool] = False

    def run(self, context: ActionContext, network: Network) -> None:
        """Change `network.head` or `network.backbone` in place, or write files. Collective: runs on all ranks."""
        raise NotImplementedError

    def checksums(self) -> dict[str, str]:
        """Return checksums, by path, of the files that this action reads. A run resumes only if they are unchanged."""
        return {}

    def images_read(self, counts: np.ndarray) -> int:
        """Return how many training images this action sends through the backbone, for the run's reported cost."""
        return int(counts.sum()) if self.uses_features else 0

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
        """Return the network's class prior after this action, up to a factor, given its exact prior `before`.

        Return a prior only if it is exact, because `--prior` relies on it. With None, the prior is fitted on `val`.
        """
        return None

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        """Raise a UserError if the action cannot work on this model and head."""
        if is_new_head and not config.start:
            raise UserError(f"{self.name} works on the head of an earlier stage, so it cannot have a new one.")
