description: Cross-entropy, then less weight for the images that shape the boundary most
extends: drw
stages.reweight.loss: influence-balanced
presets:
  cifar: {schedule.milestones: [100, 160, 180]}
