"""Class-aware samplers, which decide what images an epoch holds.

Class counts always refer to the original training set, without any generated images.
"""

from typing import ClassVar

import numpy as np

from longtail.trainer.config.settings.components import Component, register


class Pool:
    """The indices (rows) of the training images that a sampler draws from, grouped by class.

    Images that the run has generated, as in CAM-based sampling, follow the originals and are not in `counts`.
    """

    def __init__(self, labels: np.ndarray, counts: np.ndarray) -> None:
        self.labels, self.counts = labels, counts
        self._rows = np.argsort(labels, kind="stable")
        self._sizes = np.bincount(labels, minlength=len(counts))
        self._starts = self._sizes.cumsum() - self._sizes

    def by_class(self) -> list[np.ndarray]:
        """Return one array of rows for each class."""
        return np.split(self._rows, self._starts[1:])

    def draw(self, probabilities: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """Draw `size` rows with replacement. Each draw picks a class by `probabilities`, then a row of that class."""
        classes = np.repeat(np.arange(len(self.counts)), random.multinomial(size, probabilities / probabilities.sum()))
        return random.permutation(self._rows[self._starts[classes] + random.integers(self._sizes[classes])])


class Sampler(Component):
    """Which images an epoch holds, and in which order.

    Subclass it, declare its settings as fields, and implement `weights`. Each draw then picks a class by those weights,
    and a random image of that class. To sample in any other way, also override `length` and `draw`. Every rank draws
    the whole epoch and takes its own slice.

    Class attributes:
        draws_by_class: Whether it picks a class and then an image. Only such a sampler draws generated images.
    """

    draws_by_class: ClassVar[bool] = True

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        """Return the relative probability of drawing each class.

        The weights of the last epoch determine the model's class prior, which `--prior` corrects for.

        Args:
            counts: The number of training images in each class.
            progress: The current epoch, counted from 1, divided by the number of epochs in the schedule.

        Returns:
            One number for each class, none below zero.
        """
        raise NotImplementedError

    def probabilities(self, counts: np.ndarray, progress: float) -> np.ndarray:
        """Return `weights`, normalised to sum to 1."""
        weights = np.asarray(self.weights(counts, progress), np.float64)
        return weights / weights.sum()

    def changes_over_time(self, counts: np.ndarray) -> bool:
        """Return whether the weights halfway through training differ from those at its end."""
        return not np.array_equal(self.probabilities(counts, 0.5), self.probabilities(counts, 1))

    def length(self, counts: np.ndarray) -> int:
        """Return the number of images in an epoch. Training drops the last batch if it is incomplete."""
        return int(counts.sum())

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        """Draw the images of one epoch.

        Args:
            pool: The `labels` of all rows, the `counts` of the classes, and the rows `by_class()`.
            progress: As for `weights`.
            random: A seeded generator. Take all random numbers from it, so that ranks and resumed runs agree.

        Returns:
            `length(pool.counts)` rows of the pool, in the order of training.
        """
        return pool.draw(self.probabilities(pool.counts, progress), self.length(pool.counts), random)


@register("instance")
class Instance(Sampler):
    """Draws every image once per epoch, in random order."""

    draws_by_class = False

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        return random.permutation(self.length(pool.counts))


@register("class-balanced")
class ClassBalanced(Sampler):
    """Draws every class equally often (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return np.ones(len(counts))


@register("square-root")
class SquareRoot(Sampler):
    """Draws each class in proportion to the square root of its size (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return np.sqrt(counts)


@register("reversed")
class Reversed(Sampler):
    """Draws each class in inverse proportion to its size (Zhou et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return 1 / counts


@register("progressive")
class Progressive(Sampler):
    """Moves linearly from instance sampling to class-balanced sampling over the schedule (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return (1 - progress) * counts / counts.sum() + progress / len(counts)


@register("bbn-sampling")
class Bilateral(Sampler):
    """Interleaves BBN's two samplers, instance and reversed, for a single network (Zhou et al. 2020).

    Mixing pairs each image with its neighbour in the batch, so every pair has one image from each sampler.
    """

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return Instance().probabilities(counts, progress) + Reversed().probabilities(counts, progress)

    def length(self, counts: np.ndarray) -> int:
        return 2 * int(counts.sum())

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        return np.stack([half.draw(pool, progress, random) for half in (Instance(), Reversed())], axis=1).ravel()


@register("over-sampling")
class OverSampling(ClassBalanced):
    """Repeats the images of every class until it is as large as the largest (Zhang et al. 2021)."""

    def per_class(self, counts: np.ndarray) -> int:
        return int(counts.max())

    def length(self, counts: np.ndarray) -> int:
        return len(counts) * self.per_class(counts)

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        # Cycling through a shuffled class uses its images equally often, give or take one.
        size = self.per_class(pool.counts)
        return random.permutation(
            np.concatenate([np.resize(random.permutation(rows), size) for rows in pool.by_class()])
        )


@register("under-sampling")
class UnderSampling(OverSampling):
    """Cuts every class to the size of the smallest, with a new subset in each epoch (Zhang et al. 2021)."""

    def per_class(self, counts: np.ndarray) -> int:
        return int(counts.min())
