description: For one's own photos, a pretrained backbone lightly tuned with adapters under logit adjustment
model: timm/vit_small_patch14_dinov2.lvd142m
pretrained: true
# LoRA can be merged into the weights, so the model can be exported for timm.
network: {name: lora-if-possible, rank: 16}
batch_size: 32
epochs: 10
lr: 3.0e-3
val_every: 3
# Large first steps of Adam destroy a pretrained ViT. So the backbone gets a lower rate, and even a tiny set gets a warm-up.
schedule: {decay: cosine, milestones: [], warmup: 1, min_warmup_steps: 30}
optimizer: {kind: adamw, weight_decay: 0, backbone_rate: 0.1, adapter_rate: 0.7}
# A mirrored sign or word may be another class.
augment: {crop: resized, min_area: 0.4, jitter: 0, mirror: false}
stages:
  - {name: means, action: {name: class-means, images_per_class: 12}, head: {name: cosine, scale: 20}}
  # The sampler and the loss each remove half of the imbalance.
  - name: tune
    freeze: all-but-norms
    update_bn: false
    drop_patches: 0.4
    sampler: square-root
    loss: {name: logit-adjustment, tau: 0.5}
presets:
  # A convolutional backbone cannot take adapters. It starts from a linear probe on four layers, and every layer is trained.
  convolutional:
    layers: 4
    precision: half
    lr: 0.02
    optimizer.backbone_rate: 0.015
    optimizer.ema: 0.995  # the average starts at the initial weights, so a short run stays close to the probe
    stages.means: {action: {name: ridge, keeps_start: true}, head: linear}
    stages.tune.loss: {name: prior-smoothing, tau: 0.5}
    stages.tune.freeze: nothing
  imagenet-lt, inat2018: {batch_size: 512}
