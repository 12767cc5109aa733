description: For one's own photos, a pretrained backbone lightly tuned under logit adjustment
accumulate: 1
workers: null
checkpoint_steps: null
checkpoint_minutes: 10.0
val_every: 1
trackers: []
compile: false
cuda_graphs: false
fused_optimizer: false
overlap_copies: false
gpu_decode: false
recipe: finetune
preset: cifar
seed: 0
model: cifar_resnet8
pretrained: false
norm: batch
sync_bn: null
precision: auto
image_size: 16
batch_size: 4
epochs: 2
lr: 0.003
schedule:
  decay: cosine
  length: 2
  milestones: []
  factor: 0.01
  warmup: 0
optimizer: {kind: adamw, momentum: 0.9, nesterov: true, weight_decay: 0.0, backbone_rate: 0.1}
augment: {crop: resized, min_area: 0.25, padding: 4, mirror: true, jitter: 0.0, randaugment_ops: 0, randaugment_magnitude: 9,
  cutout: 0.0}
preprocessing:
  crop_fraction: 1.0
  interpolation: bilinear
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.201]
groups: {head_from: 100, tail_up_to: 20}
stages:
- name: means
  action: {name: class-means}
  head: {name: cosine, scale: 30.0}
- name: tune
  epochs: 2
  freeze: all-but-norms
  update_bn: false
  loss: {name: logit-adjustment, tau: 1.0}
  task: {name: classes}
  sampler: {name: instance}
  mixing: {name: none}
