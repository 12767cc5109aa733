# CIFAR-LT as in Zhang et al. (2021). Also the default for any images of at most 32 pixels a side.
model: cifar_resnet32
image_size: 32
batch_size: 128
epochs: 200
lr: 0.1
schedule: {decay: step, milestones: [160, 180], factor: 0.01, warmup: 5}
optimizer: {weight_decay: 2.0e-4}
augment: {crop: pad, padding: 4}
preprocessing: {crop_fraction: 1.0, mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
