description: Deferred re-weighting, with cross-entropy and then CS-CE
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
recipe: drw
preset: cifar
seed: 0
model: cifar_resnet8
pretrained: false
norm: group
sync_bn: null
precision: auto
image_size: 16
batch_size: 4
epochs: 1
lr: 0.002
schedule:
  decay: step
  length: 1
  milestones: [1, 1]
  factor: 0.01
  warmup: 0
optimizer: {kind: sgd, momentum: 0.9, nesterov: true, weight_decay: 0.0002, backbone_rate: 1.0}
augment: {crop: pad, min_area: 0.08, padding: 4, mirror: true, jitter: 0.0, randaugment_ops: 0, randaugment_magnitude: 9,
  cutout: 0.0}
preprocessing:
  crop_fraction: 1.0
  interpolation: bilinear
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.201]
groups: {head_from: 100, tail_up_to: 20}
stages:
- name: plain
  epochs: 1
  task: {name: classes}
  sampler: {name: instance}
  mixing: {name: none}
  loss: {name: ce}
- name: reweight
  epochs: 1
  continues: true
  loss: {name: cs-ce, weights: cs, power: 1.0, beta: 0.9999}
  task: {name: classes}
  sampler: {name: instance}
  mixing: {name: none}
