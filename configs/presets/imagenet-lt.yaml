# As in the code of Zhang et al. (2021).
model: resnet10
image_size: 224
batch_size: 512
epochs: 100
lr: 0.2
schedule: {decay: step, milestones: [60, 80], factor: 0.1}
optimizer: {weight_decay: 1.0e-4}
augment: {jitter: 0.4}
groups: {head_from: 101, tail_up_to: 19}  # many-shot is over 100 images and few-shot under 20, as in Liu et al. (2019)
