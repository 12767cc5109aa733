description: Mixup, then balanced LWS with label-aware smoothing while batch norm adapts
stages:
  - {name: mixup, mixing: mixup}
  - name: classifier
    head: lws
    freeze: backbone
    sampler: class-balanced
    loss: label-aware-smoothing
    schedule: {decay: cosine, length: 10%, milestones: [], warmup: 0}
presets:
  cifar:
    stages.mixup.schedule: {length: 400, milestones: [320, 360]}
