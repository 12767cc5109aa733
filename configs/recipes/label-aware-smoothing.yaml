description: More label smoothing for commoner classes
stages:
  - {name: train, loss: label-aware-smoothing}
