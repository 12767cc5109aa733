description: Cross-entropy weighted by the inverse of class size
stages:
  - {name: train, loss: cs-ce}
