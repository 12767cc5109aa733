"""The two halves of a `Predictor`, for tests that compare one of them with something else."""

from longtail.trainer.inference.inputs import Input
from longtail.trainer.inference.streaming import Decoded, batch_outputs


def view_of(predictor, data):
    """Return the preprocessed pixels that the model sees for an image file's bytes."""
    return predictor._decode(Input("", data)).view


def probabilities_of(predictor, views):
    logits = batch_outputs(predictor.network, [Decoded("", view) for view in views]).logits
    return predictor.readout(logits).softmax(1).cpu()
