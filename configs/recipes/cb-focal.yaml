description: Focal loss weighted by the effective number of images
stages:
  - {name: train, loss: cb-focal}
presets:
  cifar10-50: {stages.train.loss.gamma: 2}
  cifar100: {stages.train.loss.beta: 0.9}
  cifar100-50: {stages.train.loss.beta: 0.99}
