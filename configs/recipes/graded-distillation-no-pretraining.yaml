description: Graded distillation into a student that starts from scratch
stages:
  - {name: teacher, loss: three-head}
  - {name: student, start: scratch, loss: three-head, distill: {name: graded, teacher: teacher}}
presets:
  cifar: {schedule.factor: 0.1, optimizer.weight_decay: 5.0e-4}
  cifar10:
    stages.teacher.loss: {cuts: [2, 4], fusion: 0.002}
    stages.student.loss: {cuts: [2, 4], fusion: 0.002}
  cifar10-10:
    stages.teacher.loss: {fusion: 0.04}
    stages.student.loss: {fusion: 0.04}
  cifar100-50:
    stages.teacher.loss: {fusion: 0.01}
    stages.student.loss: {fusion: 0.01}
  cifar100-10:
    stages.teacher.loss: {fusion: 0.28}
    stages.student.loss: {fusion: 0.28}
