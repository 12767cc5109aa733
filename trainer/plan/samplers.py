"""Which images an epoch draws. Counts are always those of the original training set."""

from typing import ClassVar

import numpy as np

from longtail.trainer.config.settings.components import Component, register


class Pool:
    """The rows to draw from, by class. Generated images follow the originals and are left out of `counts`."""

    def __init__(self, labels: np.ndarray, counts: np.ndarray) -> None:
        self.labels, self.counts = labels, counts
        self._rows = np.argsort(labels, kind="stable")
        self._sizes = np.bincount(labels, minlength=len(counts))
        self._starts = self._sizes.cumsum() - self._sizes

    def by_class(self) -> list[np.ndarray]:
        return np.split(self._rows, self._starts[1:])

    def draw(self, probabilities: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """Independent draws of a class, then of one of its rows."""
        classes = np.repeat(np.arange(len(self.counts)), random.multinomial(size, probabilities / probabilities.sum()))
        return random.permutation(self._rows[self._starts[classes] + random.integers(self._sizes[classes])])


class Sampler(Component):
    """Which images an epoch holds, and in which order.

    Subclass it, declare its settings as fields, and write `weights`: each draw then picks a class, and one of its
    images. For anything else, also write `length` and `draw`. Every process draws the whole epoch.

    Class attributes:
        draws_by_class: Whether it draws from the pool's classes, and so reaches generated images.
    """

    draws_by_class: ClassVar[bool] = True

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        """Each class's probability of being drawn, up to a factor. `--prior` relies on those of the last epoch.

        Args:
            counts: The training images of each class.
            progress: The epoch, counted from 1, over the schedule's epochs.

        Returns:
            One number for each class, none below zero.
        """
        raise NotImplementedError

    def probabilities(self, counts: np.ndarray, progress: float) -> np.ndarray:
        weights = np.asarray(self.weights(counts, progress), np.float64)
        return weights / weights.sum()

    def length(self, counts: np.ndarray) -> int:
        """The images in an epoch. A last, partial batch is dropped."""
        return int(counts.sum())

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        """One epoch's images.

        Args:
            pool: The `labels` of all rows, the `counts` of the classes, and the rows `by_class()`.
            progress: As for `weights`.
            random: The epoch's generator. Use no other, or processes and resumed runs will disagree.

        Returns:
            `length(pool.counts)` rows of the pool, in the order of training.
        """
        return pool.draw(self.probabilities(pool.counts, progress), self.length(pool.counts), random)


@register("instance")
class Instance(Sampler):
    """Each image once, shuffled."""

    draws_by_class = False

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        return random.permutation(self.length(pool.counts))


@register("class-balanced")
class ClassBalanced(Sampler):
    """Every class equally often (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return np.ones(len(counts))


@register("square-root")
class SquareRoot(Sampler):
    """Each class by the square root of its size (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return np.sqrt(counts)


@register("reversed")
class Reversed(Sampler):
    """Each class by the inverse of its size (Zhou et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return 1 / counts


@register("progressive")
class Progressive(Sampler):
    """From instance sampling to class-balanced sampling, over the schedule (Kang et al. 2020)."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return (1 - progress) * counts / counts.sum() + progress / len(counts)


@register("bbn-sampling")
class Bilateral(Sampler):
    """BBN's two samplers (Zhou et al. 2020) for one network. They alternate, so mixing pairs one image of each."""

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return Instance().probabilities(counts, progress) + Reversed().probabilities(counts, progress)

    def length(self, counts: np.ndarray) -> int:
        return 2 * int(counts.sum())

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        return np.stack([half.draw(pool, progress, random) for half in (Instance(), Reversed())], axis=1).ravel()


@register("over-sampling")
class OverSampling(ClassBalanced):
    """Every class repeated to the size of the largest, as in Zhang et al. (2021)."""

    def per_class(self, counts: np.ndarray) -> int:
        return int(counts.max())

    def length(self, counts: np.ndarray) -> int:
        return len(counts) * self.per_class(counts)

    def draw(self, pool: Pool, progress: float, random: np.random.Generator) -> np.ndarray:
        # Cycling through a shuffled class uses each image equally often, and the remainder without replacement.
        size = self.per_class(pool.counts)
        return random.permutation(
            np.concatenate([np.resize(random.permutation(rows), size) for rows in pool.by_class()])
        )


@register("under-sampling")
class UnderSampling(OverSampling):
    """Every class cut to the size of the smallest, anew in each epoch, as in Zhang et al. (2021)."""

    def per_class(self, counts: np.ndarray) -> int:
        return int(counts.min())
