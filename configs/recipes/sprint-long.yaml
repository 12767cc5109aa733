description: From scratch as well as possible within the cost of plain ce, as sprint for longer and with mixed images
extends: sprint
model: wide64
epochs: 160
optimizer: {weight_decay: 0.15, min_decay_epochs: 2}
stages:
  small: {mixing: &mixup {name: mixup, alpha: 0.2}}
  full: {epochs: 36%, mixing: *mixup}
  clean: {epochs: 4%, augment.autoaugment: null}
presets:
  cifar:
    epochs: 90
    optimizer: {weight_decay: 0.2, min_decay_epochs: 2}
    augment: {cutout: 0}
    stages:
      small: &two_views
        loss: {name: view-consistency, consistency: 2, temperature: 3}
        mixing: &cutmix {name: cutmix, probability: 0.5}
        views: [{}]
      full: *two_views
      "0": {head.scale: 12}
      "*": {loss: {tau: 1.1, epsilon: 0.05}}
  # The rarest of 100 classes have so few images that the network memorises them. A larger tau makes up for that.
  cifar100:
    stages.*.loss.tau: 1.3
  thumbnails:
    epochs: 80
    stages:
      tiny: {mixing: *cutmix}
      full: {epochs: 26%}
      "*": {loss: {tau: 1.2, epsilon: 0.03}}
  photos:
    epochs: 90
    augment: {autoaugment: imagenet}
  # Not run.
  imagenet-lt, inat2018, places-lt:
    model: resnet50
    epochs: 120
    augment: {autoaugment: imagenet, cutout: 0}
