"""The RandAugment and AutoAugment policies, which choose each image's operations and their strengths."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from longtail.trainer.config.settings.images import MAX_MAGNITUDE

# One round of augmentation, as two arrays: the name of each image's operation, and its strength.
Round = tuple[np.ndarray, np.ndarray]

# Each function converts a level from -1 to 1 into the operation's argument (such as degrees or pixels), given the image
# size. RandAugment picks operations by their position in this dictionary, so the order must not change.
AMOUNTS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "identity": lambda level, side: level,
    "shear_x": lambda level, side: 0.3 * level,
    "shear_y": lambda level, side: 0.3 * level,
    "translate_x": lambda level, side: np.round(0.45 * level * side),
    "translate_y": lambda level, side: np.round(0.45 * level * side),
    "rotate": lambda level, side: 30 * level,
    "brightness": lambda level, side: 1 + 0.9 * level,
    "saturation": lambda level, side: 1 + 0.9 * level,
    "contrast": lambda level, side: 1 + 0.9 * level,
    "sharpness": lambda level, side: 1 + 0.9 * level,
    "posterize": lambda level, side: 8 - np.round(4 * np.abs(level)),
    "solarize": lambda level, side: 255 * (1 - np.abs(level)),
    "autocontrast": lambda level, side: level,
    "equalize": lambda level, side: level,
}
# AutoAugment's amounts follow torchvision's, so that tests can compare the two pixel by pixel.
AUTOAUGMENT_AMOUNTS = AMOUNTS | {
    "rotate": lambda level, side: -30 * level,
    "shear_x_from_corner": AMOUNTS["shear_x"],
    "shear_y_from_corner": AMOUNTS["shear_y"],
    "translate_x": lambda level, side: np.trunc(150 / 331 * level * side),
    "translate_y": lambda level, side: np.trunc(150 / 331 * level * side),
}
TORCHVISION_NAMES = {
    "ShearX": "shear_x_from_corner",
    "ShearY": "shear_y_from_corner",
    "TranslateX": "translate_x",
    "TranslateY": "translate_y",
    "Color": "saturation",
}
AUTOAUGMENT_LEVELS = 9


def randaugment(choices: np.ndarray, magnitudes: np.ndarray | float, side: int) -> Round:
    """Draw one round of RandAugment (Cubuk et al. 2020).

    `choices` has two uniform random numbers for each image, which pick the operation and its sign.
    """
    names = np.array(list(AMOUNTS))[(choices[:, 0].astype(float) * len(AMOUNTS)).astype(int)]
    levels = np.clip(magnitudes, 0, MAX_MAGNITUDE) / MAX_MAGNITUDE * np.where(choices[:, 1] < 0.5, -1, 1)
    return names, _amounts(AMOUNTS, names, levels, side)


def autoaugment(choices: np.ndarray, policy: str, side: int) -> Iterator[Round]:
    """Draw the two rounds of AutoAugment (Cubuk et al. 2019).

    `choices` has five uniform random numbers for each image. The first picks the sub-policy. The other four are two for
    each round: whether its operation is applied, and the sign of its magnitude.
    """
    all_names, probabilities, levels = _policy(policy)
    picks = (choices[:, 0].astype(float) * len(all_names)).astype(int)
    for turn in range(2):
        applies, sign = choices[:, 1 + 2 * turn : 3 + 2 * turn].T
        names = np.where(applies < probabilities[picks, turn], all_names[picks, turn], "identity")
        yield names, _amounts(AUTOAUGMENT_AMOUNTS, names, levels[picks, turn] * np.where(sign < 0.5, -1, 1), side)


def _amounts(table: dict, names: np.ndarray, levels: np.ndarray, side: int) -> np.ndarray:
    return np.select([names == name for name in table], [amount(levels, side) for amount in table.values()])


@cache
def _policy(name: str) -> tuple[np.ndarray, ...]:
    """Return a published policy's operations, probabilities and levels, each with shape sub-policies × 2."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy  # slow to import, and few recipes need it

    policy = AutoAugment(AutoAugmentPolicy.CIFAR10 if name == "cifar" else AutoAugmentPolicy.IMAGENET).policies
    entries = [
        (TORCHVISION_NAMES.get(operation, operation.lower()), probability, (level or 0) / AUTOAUGMENT_LEVELS)
        for pair in policy
        for operation, probability, level in pair
    ]
    return tuple(np.array(column).reshape(-1, 2) for column in zip(*entries, strict=True))
