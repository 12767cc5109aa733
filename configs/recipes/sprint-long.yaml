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
      - &first
        name: small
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
  cifar100:
    stages: {small: {loss.tau: 1.3}, full: {loss.tau: 1.3}}
  thumbnails:
    epochs: 132
    stages:
      - {<<: *first, name: tiny, epochs: 50%, image_size: 50%}
      - {name: small, epochs: 20%, image_size: 75%, continues: true, <<: *two_views}
      - {name: full, epochs: 26%, image_size: 75%, continues: true, <<: *two_views, augment: {crop: window, min_area: 0.5625}}
      - *clean
      - *offset
  photos:
    epochs: 90
    augment: {autoaugment: imagenet}
  # Not run.
  imagenet-lt, inat2018, places-lt:
    model: resnet50
    epochs: 120
    augment: {autoaugment: imagenet, cutout: 0}
