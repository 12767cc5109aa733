description: From scratch as well as possible within the cost of plain ce, as sprint with several networks or more epochs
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
    epochs: 42
    model_options: {members: 3}
    optimizer: {weight_decay: 0.2, min_decay_epochs: 2}
    augment: {cutout: 0}
    stages:
      - name: small
        epochs: 60%
        image_size: 75%
        head: {name: cosine, scale: 12}
        <<: &two_views
          loss: {name: view-consistency, tau: 1.1, epsilon: 0.05, consistency: 2, temperature: 3}
          mixing: {name: cutmix, probability: 0.5}
          views: [{}]
      - {name: full, epochs: 36%, continues: true, <<: *two_views}
      - &clean
        name: clean
        epochs: 4%
        continues: true
        loss: {name: prior-smoothing, epsilon: 0.05}
        augment: {crop: pad, padding: 0, rotation: 0, saturation: 0, contrast: 0, brightness: 0, tint: 0, greyscale: 0, cutout: 0, autoaugment: null}
      - &offset {name: offset, action: offset-memorisation}
  # With few, large classes a second view gains nothing, so its time goes to more epochs on harder images.
  cifar10:
    epochs: 144
    model_options: {members: 2}
    optimizer: {weight_decay: 0.15, min_decay_epochs: 2}
    augment: {autoaugment: cifar, saturation: 0.4, contrast: 0.1, brightness: 0.05, cutout: 0.25}
    stages:
      - {name: small, epochs: 60%, image_size: 75%, head: {name: cosine, scale: 16}, mixing: *mixup, loss: &smoothed {name: prior-smoothing, epsilon: 0.15}}
      - {name: full, epochs: 36%, continues: true, mixing: *mixup, loss: *smoothed}
      - {<<: *clean, loss: *smoothed}
      - *offset
  cifar100:
    stages: {small: {loss.tau: 1.3}, full: {loss.tau: 1.3}}
  # Each member trains as the one network of `sprint` does. Its settings are repeated, because the blocks above have replaced them.
  thumbnails:
    epochs: 35
    model_options: {members: 3}
    optimizer: {weight_decay: 0.2, min_decay_epochs: 2}
    augment: {autoaugment: null, saturation: 0.7, contrast: 0.35, brightness: 0.1, cutout: 0}
    stages:
      - name: tiny
        epochs: 50%
        image_size: 50%
        head: {name: cosine, scale: 12}
        <<: &unmixed
          loss: {name: view-consistency, tau: 1.2, epsilon: 0.03, consistency: 2, temperature: 3}
          views: [{}]
      - {name: small, epochs: 20%, image_size: 75%, continues: true, <<: *unmixed}
      - {name: full, epochs: 25%, image_size: 75%, continues: true, <<: *unmixed, augment: {crop: window, min_area: 0.5625}}
      - {<<: *clean, epochs: 5%, loss: {name: prior-smoothing, epsilon: 0.03}}
      - *offset
  photos:
    epochs: 90
    augment: {autoaugment: imagenet}
  # Not run.
  imagenet-lt, inat2018, places-lt:
    model: resnet50
    epochs: 120
    augment: {autoaugment: imagenet, cutout: 0}
