description: From scratch as soon as possible, with a wide network, Muon, logit adjustment and a growing image
model: wide48
pretrained: false
network: standardised
precision: half
batch_size: 128
epochs: 34
lr: 0.03
schedule: {decay: linear, milestones: [], warmup: 3%, hold: 30%}
optimizer: {kind: muon, weight_decay: 0.2, min_decay_epochs: 1.5, decay_norms: false, backbone_rate: 1}
augment: {jitter: 0, saturation: 0.3, contrast: 0.3, brightness: 0.1, cutout: 0.25}
stages:
  - {name: small, epochs: 60%, image_size: 75%, head: &head {name: cosine, scale: 16}, loss: &loss {name: prior-smoothing, epsilon: 0.15}}
  - {name: full, epochs: 32%, continues: true, loss: *loss}
  # Training ends on sharp, unchanged images, as at test time. This matters most for batch norm's statistics.
  - name: clean
    epochs: 8%
    continues: true
    loss: *loss
    augment: &clean {crop: pad, padding: 0, rotation: 0, saturation: 0, contrast: 0, brightness: 0, tint: 0, cutout: 0}
presets:
  cifar:
    augment: {crop: affine, rotation: 12, saturation: 0.9, tint: 0.03}
  thumbnails:
    model: wide64
    epochs: 35
    model_options: {expansion: 6}
    optimizer: {min_decay_epochs: 2}
    augment: {crop: resized, min_area: 0.2, rotation: 0, saturation: 0.7, contrast: 0.35, tint: 0, greyscale: 0.1, cutout: 0}
    stages:
      - name: tiny
        epochs: 50%
        image_size: 50%
        head: {name: cosine, scale: 12}
        loss: &two_views {name: view-consistency, tau: 1.2, epsilon: 0.03, consistency: 2, temperature: 3}
        views: [{}]
      - {name: small, epochs: 20%, image_size: 75%, continues: true, loss: *two_views, views: [{}]}
      # Resampling blurs images this small. So this stage sees parts of them at full resolution, 48 of the 64 pixels a side.
      - name: full
        epochs: 25%
        image_size: 75%
        continues: true
        loss: *two_views
        views: [{}]
        augment: {crop: window, min_area: 0.5625}
      - {name: clean, epochs: 5%, continues: true, loss: {name: prior-smoothing, epsilon: 0.03}, augment: {<<: *clean, greyscale: 0}}
      - {name: offset, action: offset-memorisation}
  digits:
    batch_size: 32
    augment: {crop: affine, rotation: 12, cutout: 0}
    stages.small.image_size: 100%
  photos:
    batch_size: 64
    epochs: 32
    augment: {min_area: 0.35}
  # Not run.
  imagenet-lt, inat2018, places-lt:
    model: resnet50
    batch_size: 512
    epochs: 36
    augment: {min_area: 0.16, cutout: 0}
    stages.small: {image_size: 57%, head.scale: 30}
