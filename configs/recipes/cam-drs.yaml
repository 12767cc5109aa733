description: Deferred balanced sampling, with new images of rare classes made from activation maps
stages:
  - {name: plain, epochs: before-decay}
  - {name: cam, action: {name: cam, cap: 100}}
  - {name: resample, generated: cam, sampler: class-balanced, lr: 10%, schedule: {length: 33%, warmup: 0}}
presets:
  cifar:
    stages.cam.action.cap: null
    stages.resample: {lr: 1.0e-3, schedule: {length: 40, milestones: [20]}}
  imagenet-lt, inat2018:
    stages.resample.schedule: {length: 40, milestones: [20]}
  inat2018: {stages.cam.action.cap: 50}
