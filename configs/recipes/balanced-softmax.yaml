description: The log prior added to the logits in training
stages:
  - {name: train, loss: balanced-softmax}
