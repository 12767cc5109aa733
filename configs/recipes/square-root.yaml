description: Classes drawn by the square root of their size
stages:
  - {name: train, sampler: square-root}
