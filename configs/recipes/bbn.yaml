description: Two branches, with the weight moving from the set as it is to reversed sampling (Zhou et al. 2020)
network: two-branches
stages:
  - {name: train, mixing: bbn}
presets:
  cifar: {schedule.milestones: [120, 160]}
  inat2018:
    epochs: 180
    batch_size: 128
    lr: 0.05
    schedule: {milestones: [120, 160]}
