description: Input mixup, then a short stage without it
stages:
  - {name: mixup, mixing: mixup}
  - {name: finetune, lr: 1%, schedule: {length: 10%, warmup: 0}}
presets:
  cifar:
    schedule: {length: 400, milestones: [320, 360]}
  cifar, imagenet-lt, inat2018:
    stages.finetune.schedule: {milestones: [8, 16], length: 20, factor: 0.1}
