description: Input mixup
stages:
  - {name: train, mixing: mixup}
presets:
  cifar:
    schedule: {length: 400, milestones: [320, 360]}
