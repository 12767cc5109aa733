description: Cross-entropy, then the log prior taken from the logits
stages:
  - {name: train}
  - {name: adjust, action: adjust-logits}
