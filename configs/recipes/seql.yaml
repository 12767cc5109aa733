description: Softmax equalisation, which spares rare classes most of their negative gradients
stages:
  - {name: train, loss: seql}
presets:
  cifar100-50: {stages.train.loss.threshold: 0.006}
