description: LIFT, adapters in a frozen CLIP transformer under logit adjustment, scored on five crops
model: timm/vit_base_patch16_clip_quickgelu_224.openai
pretrained: true
network: adaptformer
batch_size: 128
epochs: 10
lr: 0.01
schedule: {decay: cosine, milestones: [], warmup: 0}
optimizer: {kind: sgd, nesterov: false, weight_decay: 5.0e-4, backbone_rate: 1}
augment: {crop: resized, min_area: 0.08, jitter: 0}
# Crops of 224 pixels from a short side of 248.
preprocessing: {fit: crop, crop_fraction: 0.903, five_crops: true, interpolation: bilinear}
stages:
  - {name: means, action: {name: class-means, unit_features: false}, head: {name: cosine, scale: 25}}
  - {name: tune, freeze: all-but-adapters, update_bn: false, loss: logit-adjustment}
presets:
  inat2018: {epochs: 20}
