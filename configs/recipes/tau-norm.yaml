description: Cross-entropy, then each class's weights scaled to one length
stages:
  - {name: train}
  - {name: normalise, action: tau-norm}
