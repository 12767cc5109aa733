description: From scratch as well as possible within the cost of plain ce, as sprint with a wider network and harder images
extends: sprint
model: wide64
epochs: 160
optimizer: {weight_decay: 0.15, min_decay_epochs: 2}
stages:
  small: {mixing: &mixing {name: mixup, alpha: 0.2}}
  full: {epochs: 36%, mixing: *mixing}
  clean: {epochs: 4%, augment.autoaugment: null}
presets:
  cifar:
    augment: {autoaugment: cifar, saturation: 0.4, contrast: 0.1, brightness: 0.05}
  thumbnails:
    epochs: 150
    model_options: {expansion: 8}
    augment: {autoaugment: imagenet, saturation: 0.3, contrast: 0.1}
    stages:
      tiny: {epochs: 30%, mixing: *mixing}
      small: {epochs: 30%}
  photos:
    epochs: 90
    augment: {autoaugment: imagenet}
  # Not run.
  imagenet-lt, inat2018, places-lt:
    model: resnet50
    epochs: 120
    augment: {autoaugment: imagenet, cutout: 0}
