description: A small pretrained network that learns from a finished run, given as teacher=RUN
extends: finetune
model: timm/mobilenetv4_conv_small.e2400_r224_in1k
network: plain
image_size: 192
epochs: 16
optimizer.ema: null
# Strong augmentation is safe here, because the teacher labels the same crop that the student sees.
augment: {min_area: 0.25, jitter: 0.2, rotation: 20}
presets:
  convolutional:
    optimizer.backbone_rate: 0.01
    stages.tune.freeze: first-layers  # they cost the most to train, and changing them disturbs the later layers
stages.tune:
  distill: {name: kd, alpha: 0.9, temperature: 3}
