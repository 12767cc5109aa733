description: Cross-entropy weighted by the effective number of images
stages:
  - {name: train, loss: cb-ce}
presets:
  cifar100: {stages.train.loss.beta: 0.9}
