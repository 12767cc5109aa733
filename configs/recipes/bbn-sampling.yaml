description: Half of each batch as the set is, half reversed
stages:
  - {name: train, sampler: bbn-sampling}
