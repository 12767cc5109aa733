description: Logit adjustment with probabilistic contrastive learning on three views (Du et al. 2024)
optimizer: {nesterov: false}
augment: {jitter: 0.4, randaugment_ops: 2, randaugment_magnitude: 30, randaugment_deviation: 1.5}
stages:
  - name: train
    head: cosine
    loss: proco
    views:
      - &contrastive
        crop: resized
        min_area: 0.08
        autoaugment: null
        randaugment_ops: 0
        jitter: 0.4
        hue: 0.1
        jitter_probability: 0.8
        greyscale: 0.2
        cutout: 0
      - *contrastive
presets:
  cifar, digits:
    augment: {jitter: 0, randaugment_ops: 0}
    stages.train: {head: linear, loss: {hidden: 512, dimensions: 128, temperature: 0.1}}
  cifar:
    batch_size: 256
    lr: 0.3
    schedule: {factor: 0.1, warmup_from: 0}
    augment: {autoaugment: cifar, cutout: 0.5, cutout_fill: black}
  imagenet-lt, inat2018:
    model: resnet50
    epochs: 90
    batch_size: 256
    schedule: {decay: cosine, milestones: []}
  imagenet-lt: {lr: 0.1, optimizer.weight_decay: 5.0e-4}
  inat2018:
    preprocessing: {mean: [0.466, 0.471, 0.380], std: [0.195, 0.194, 0.192]}
