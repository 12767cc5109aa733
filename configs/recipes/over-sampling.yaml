description: Every class repeated up to the size of the largest
stages:
  - {name: train, sampler: over-sampling}
