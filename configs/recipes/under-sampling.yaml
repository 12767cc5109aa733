description: Every class cut to the size of the smallest, anew each epoch
stages:
  - {name: train, sampler: under-sampling}
