description: Classifier re-training, of a new head on a frozen backbone with balanced classes
stages:
  - {name: train}
  - name: classifier
    head: linear
    freeze: backbone
    sampler: class-balanced
    schedule: {decay: cosine, length: 10%, milestones: [], warmup: 0}
presets:
  cifar:
    stages.classifier:
      schedule: {decay: step, length: 30, milestones: [10, 20], factor: 0.1, warmup: 5}
      optimizer: {weight_decay: 5.0e-4}
