description: Three heads for all, medium and tail classes, whose logits are summed
stages:
  - {name: train, loss: three-head}
presets:
  cifar: {schedule.factor: 0.1, optimizer.weight_decay: 5.0e-4}
  cifar10:
    stages.train.loss: {cuts: [2, 4], fusion: 0.002}
  cifar10-10:
    stages.train.loss: {fusion: 0.04}
  cifar100-50:
    stages.train.loss: {fusion: 0.01}
  cifar100-10:
    stages.train.loss: {fusion: 0.28}
