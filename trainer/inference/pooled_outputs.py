"""Turning a stream of the outputs for images into a stream of the outputs for their groups."""

from collections.abc import Iterable, Iterator
from itertools import tee

import torch

from longtail.common.text import some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.images.circumstances import Circumstances
from longtail.trainer.evaluation.pooling import GroupMeans
from longtail.trainer.inference.streaming import Decoded, Outputs


def pooled_outputs(batches: Iterable[Outputs], sizes: Iterable[int]) -> Iterator[Outputs]:
    """Merge the outputs of consecutive images into one output per group. `sizes` gives each group's image count.

    A group is flagged as unfamiliar if most of its images are. If any of its images cannot be read, the whole group is
    rejected, so that a prediction never depends on which files happened to be readable.
    """
    sizes, ahead = tee(sizes)
    means, waiting = GroupMeans(ahead), list[Decoded | Reject]()
    for batch in batches:
        count, images = len(batch.images) + len(batch.rejects), iter(batch.images)
        # The pixels are dropped, because a group may have thousands of images.
        waiting += (batch.rejects.get(at) or _without_pixels(next(images)) for at in range(count))
        flags = batch.logits.new_zeros(len(batch.images)) if batch.unfamiliar is None else batch.unfamiliar
        values = batch.logits.new_zeros(count, batch.logits.shape[1] + 1)
        values[[at for at in range(count) if at not in batch.rejects]] = torch.column_stack([batch.logits, flags])
        pooled, groups = means.add(values), []
        for size in (next(sizes) for _ in range(len(pooled))):
            groups.append(_as_one(waiting[:size]))
            del waiting[:size]
        pooled = pooled[[at for at, group in enumerate(groups) if isinstance(group, Decoded)]]
        yield Outputs(
            images=[group for group in groups if isinstance(group, Decoded)],
            features=pooled[:, :0],
            logits=pooled[:, :-1],
            unfamiliar=None if batch.unfamiliar is None else pooled[:, -1] > 0.5,
            rejects={at: group for at, group in enumerate(groups) if isinstance(group, Reject)},
        )


def _without_pixels(image: Decoded) -> Decoded:
    return image._replace(view=image.view[:0].copy())


def _as_one(members: list[Decoded | Reject]) -> Decoded | Reject:
    if rejects := [member for member in members if isinstance(member, Reject)]:
        others = f" (nor can {some(reject.source for reject in rejects[1:])} be used)" if rejects[1:] else ""
        return Reject(source=rejects[0].source, reason=f"{rejects[0].reason}{others}, so its group has no answer")
    images = [member for member in members if isinstance(member, Decoded)]
    return images[0]._replace(circumstances=Circumstances.first_known(image.circumstances for image in images))
