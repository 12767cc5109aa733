description: Cross-entropy with smoothed labels
stages:
  - {name: train, loss: label-smoothing}
