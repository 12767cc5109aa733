description: Our choice from scratch, with balanced softmax, RandAugment, Cutout and a long cosine schedule
schedule: {decay: cosine, length: 200%, milestones: [], warmup: 2.5%}
optimizer: {weight_decay: 5.0e-4}
augment: {randaugment_ops: 2, cutout: 0.25}
stages:
  - {name: train, loss: balanced-softmax}
presets:
  cifar: {schedule.length: 600, augment.cutout: 0.5}
