description: Distillation of a balanced-softmax teacher's flattened probabilities
stages:
  - {name: teacher, loss: balanced-softmax}
  - {name: student, start: scratch, loss: balanced-softmax, distill: {name: dive, teacher: teacher}}
presets:
  cifar: {schedule.milestones: [120, 160]}
