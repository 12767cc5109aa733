description: Balanced softmax, with boxes from a class-balanced batch pasted in (Park et al. 2022)
optimizer: {nesterov: false}
stages:
  - {name: train, mixing: cmo, loss: balanced-softmax}
presets:
  cifar: {schedule.warmup_from: 0}
  imagenet-lt, inat2018:
    model: resnet50
    lr: 0.1
    optimizer: {weight_decay: 2.0e-4}
  imagenet-lt:
    epochs: 100
    batch_size: 128
    schedule: {milestones: [60, 80], warmup: 5, warmup_from: 0}
    stages.train.mixing: {skip_first: 0.04, skip_last: 0.03}
  inat2018:
    epochs: 200  # the authors' command says 100, but their code decays at 160
    batch_size: 256
    schedule: {milestones: [75, 160], warmup: 5, warmup_from: 0}
