# For the demo's few hundred 8×8 digits. They are not mirrored, since a mirrored digit is a different sign.
# The schedule is a cosine, since a step decay would leave the later stages too low a rate to learn.
model: cifar_resnet8
image_size: 8
batch_size: 32
epochs: 15
lr: 0.05
schedule: {decay: cosine, warmup: 1}
augment: {crop: pad, padding: 1, mirror: false}
preprocessing: {crop_fraction: 1.0, mean: [0.3, 0.3, 0.3], std: [0.38, 0.38, 0.38]}
