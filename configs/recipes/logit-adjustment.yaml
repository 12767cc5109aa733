description: The log prior, times tau, added to the logits in training
stages:
  - {name: train, loss: logit-adjustment}
