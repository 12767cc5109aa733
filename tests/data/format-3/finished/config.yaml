version: 3
recipe: ce
preset: cifar
description: Plain cross-entropy, the baseline
groups: {head_from: 100, tail_up_to: 20}
scored_split: null
taxonomy: null
code: []
accumulate: 1
workers: null
cache_gb: null
checkpoint_steps: null
checkpoint_minutes: 10.0
val_every: 1
trackers: []
compile: false
cuda_graphs: false
fused_optimizer: false
overlap_copies: false
gpu_decode: false
seed: 0
model: cifar_resnet8
model_options: {}
layers: 1
network: {name: plain}
pretrained: false
start: null
refit: false
redraw_holdout: true
norm: group
sync_bn: null
precision: auto
image_size: 16
batch_size: 4
epochs: 2
epoch_images: null
lr: 0.1
schedule:
  decay: step
  length: 2
  milestones: [2, 2]
  factor: 0.01
  warmup: 0
  hold: 0
  min_warmup_steps: 0
  warmup_from: 0.3333333333333333
optimizer:
  kind: sgd
  options: {}
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0002
  backbone_rate: 1.0
  adapter_rate: null
  decay_norms: true
  groups: []
  clip_norm: null
  sam: null
  ema: null
augment:
  crop: pad
  min_area: 0.08
  padding: 4
  zoom: [0.85, 1.4]
  shift: 0.1
  shear: 0.15
  stretch: 0.12
  mirror: true
  vertical_flip: false
  rotation: 0.0
  autoaugment: null
  randaugment_ops: 0
  randaugment_magnitude: 9
  randaugment_deviation: 0.0
  jitter: 0.0
  hue: 0.0
  jitter_probability: 1.0
  saturation: 0.0
  contrast: 0.0
  brightness: 0.0
  tint: 0.0
  greyscale: 0.0
  cutout: 0.0
  cutout_fill: grey
preprocessing:
  fit: crop
  crop_fraction: 1.0
  five_crops: false
  interpolation: bilinear
  resizer: pillow
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.201]
stages:
- name: train
  epochs: 2
  task: {name: classes}
  sampler: {name: instance}
  mixing: {name: none}
  loss: {name: ce}
