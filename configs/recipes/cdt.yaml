description: Class-dependent temperatures
stages:
  - {name: train, loss: cdt}
