description: A cosine head on a frozen pretrained backbone, whose features are computed once
model: timm/vit_small_patch14_dinov2.lvd142m
pretrained: true
batch_size: 32
epochs: 30
lr: 1.0e-3
schedule: {decay: cosine, milestones: [], warmup: 0}
optimizer: {kind: adamw, weight_decay: 0}
stages:
  - {name: means, action: class-means, head: cosine}
  - {name: probe, freeze: backbone, update_bn: false, cache_features: true, loss: logit-adjustment}
presets:
  imagenet-lt, inat2018: {batch_size: 512}
