# One's own photos, from scratch. With fewer than tens of thousands, the finetune recipe does far better.
model: resnet10
image_size: 224
batch_size: 32
epochs: 90
lr: 0.025
schedule: {decay: cosine, warmup: 5}
optimizer: {weight_decay: 2.0e-4}
augment: {min_area: 0.25}
