description: Deferred re-sampling, with instance and then class-balanced sampling
stages:
  - {name: plain, epochs: before-decay}
  - {name: resample, epochs: after-decay, continues: true, sampler: class-balanced}
