description: Three experts kept diverse, with LDAM and deferred re-weighting, without routing (Wang et al. 2021)
network: experts
stages:
  - {name: plain, epochs: 80%, loss: ride}
  - {name: reweight, epochs: 20%, continues: true, loss: {name: ride, weights: cb, rho: 0.02}}
presets:
  cifar:
    schedule: {warmup_from: 0}
    optimizer: {weight_decay: 5.0e-4}
    augment: {rotation: 15}
    stages.plain.loss: {diversity: 0.45}
    stages.reweight.loss: {diversity: 0.45, rho: 0.05}
  imagenet-lt, inat2018:
    model: resnet50
    epochs: 100
    schedule: {milestones: [60, 80], warmup: 5, warmup_from: 0}
    optimizer: {weight_decay: 2.0e-4}
  imagenet-lt: {batch_size: 256, lr: 0.1}
  inat2018: {stages.reweight.loss.rho: 0.015}
  places-lt: {network.width: 1}  # narrower experts could not take its pretrained weights
