description: Sigmoid focal loss
stages:
  - {name: train, loss: focal}
