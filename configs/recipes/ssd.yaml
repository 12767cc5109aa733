description: A teacher that also learns rotations, rebalanced and distilled into a second head (Li et al. 2021)
stages:
  - {name: teacher, loss: ce-and-rotation, views: [{}]}
  - name: rebalance
    head: lws
    freeze: backbone
    sampler: class-balanced
    schedule: {decay: cosine, length: 10%, milestones: [], warmup: 0}
  - {name: student, start: scratch, distill: {name: ssd, teacher: rebalance}}
presets:
  cifar:  # the authors' code has no CIFAR settings, so these are the lws recipe's
    stages.rebalance:
      schedule: {decay: step, length: 30, milestones: [10, 20], factor: 0.1, warmup: 5}
      optimizer: {weight_decay: 5.0e-4}
  imagenet-lt, inat2018:  # published for ImageNet-LT, where LWS has twice the batch at twice the rate
    epochs: 135
    batch_size: 256
    lr: 0.1
    schedule: {decay: cosine, milestones: []}
    optimizer: {weight_decay: 5.0e-4, nesterov: false}
    stages.rebalance.schedule.length: 5
