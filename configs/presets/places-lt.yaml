# A ResNet-152 pretrained on ImageNet, with the first stage's settings in the code of Liu et al. (2019).
model: timm/resnet152.tv_in1k
pretrained: true
image_size: 224
batch_size: 128
epochs: 30
lr: 0.1
schedule: {decay: step, milestones: [10, 20], factor: 0.1}
optimizer: {weight_decay: 5.0e-4, backbone_rate: 0.01}
augment: {jitter: 0.4}
groups: {head_from: 101, tail_up_to: 19}  # many-shot is over 100 images and few-shot under 20, as in Liu et al. (2019)
