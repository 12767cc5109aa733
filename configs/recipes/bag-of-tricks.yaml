description: Mixup, CAM-based balanced DRS, then fine-tuning without mixup (Zhang et al. 2021)
stages:
  - {name: mixup, mixing: mixup}
  - {name: cam, action: {name: cam, cap: 100}}
  - {name: resample, generated: cam, sampler: class-balanced, mixing: mixup, lr: 10%, schedule: {length: 25%, warmup: 0}}
  - {name: finetune, sampler: class-balanced, lr: 1%, schedule: {length: 10%, warmup: 0}}
presets:
  cifar:
    stages:
      mixup: {schedule: {length: 320, milestones: []}}
      cam: {action.cap: null}
      resample: {lr: 1.0e-3, schedule: {length: 80, milestones: [40]}}
      finetune: {schedule: {length: 20, milestones: [8, 16], factor: 0.1}}
  imagenet-lt, inat2018:
    stages:
      mixup: {schedule: {length: 160%, milestones: [120%]}}
      resample: {lr: 1%, schedule: {length: 40%, milestones: []}}
      finetune: {schedule: {length: 20%, milestones: [8%, 16%]}}
  inat2018: {stages.cam.action.cap: 50}
