"""The losses by their names in a recipe."""

from longtail.trainer.objective import sigmoid_losses, softmax_losses
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.three_head import ThreeHeadLoss

LOSSES: dict[str, type[Loss]] = {
    "ce": softmax_losses.CrossEntropy,
    "cs-ce": softmax_losses.CostSensitive,
    "sqrt-cs-ce": softmax_losses.SquareRootCostSensitive,
    "cb-ce": softmax_losses.ClassBalanced,
    "ldam": softmax_losses.Ldam,
    "cdt": softmax_losses.ClassDependentTemperatures,
    "logit-adjustment": softmax_losses.LogitAdjustment,
    "balanced-softmax": softmax_losses.LogitAdjustment,
    "label-smoothing": softmax_losses.LabelSmoothing,
    "label-aware-smoothing": softmax_losses.LabelAwareSmoothing,
    "seql": softmax_losses.SoftmaxEqualisation,
    "influence-balanced": softmax_losses.InfluenceBalanced,
    "focal": sigmoid_losses.Focal,
    "cb-focal": sigmoid_losses.ClassBalancedFocal,
    "cb-sigmoid": sigmoid_losses.ClassBalancedSigmoid,
    "three-head": ThreeHeadLoss,
}
