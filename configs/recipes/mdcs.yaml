description: Three experts with different priors, each distilling a weak view into a strong one (Zhao et al. 2023)
network: experts
stages:
  - name: train
    loss: mdcs
    views:
      - {jitter: 0.4, randaugment_ops: 2, randaugment_magnitude: 30, randaugment_deviation: 1.5}
presets:
  cifar:
    epochs: 400
    batch_size: 64
    schedule: {milestones: [200, 320, 380], factor: 0.1, warmup: 20, warmup_from: 0}
    optimizer: {weight_decay: 5.0e-4}
    augment: {rotation: 15}
    stages.train.views:
      - {rotation: 0, autoaugment: cifar, cutout: 0.5, cutout_fill: black}
  imagenet-lt:
    model: resnet50
    epochs: 400
    batch_size: 256
    lr: 0.1
    schedule: {decay: cosine, milestones: []}
    optimizer: {weight_decay: 5.0e-4}
  inat2018:
    epochs: 400
    schedule: {milestones: [200, 300, 380], warmup: 5, warmup_from: 0}
    optimizer: {weight_decay: 2.0e-4}
  places-lt: {network.width: 1}  # narrower experts could not take its pretrained weights
