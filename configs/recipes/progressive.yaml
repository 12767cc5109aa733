description: Sampling that moves from instance to class-balanced
stages:
  - {name: train, sampler: progressive}
