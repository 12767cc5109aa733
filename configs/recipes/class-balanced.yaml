description: Every class drawn equally often
stages:
  - {name: train, sampler: class-balanced}
