description: Cross-entropy weighted by the inverse square root of class size
stages:
  - {name: train, loss: sqrt-cs-ce}
