description: Plain cross-entropy, the baseline
stages:
  - {name: train}
