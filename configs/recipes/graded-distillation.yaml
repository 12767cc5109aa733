description: A three-head teacher distilled head to head into a rotation-pretrained student (Gong 2024)
stages:
  - {name: teacher, loss: three-head}
  - {name: rotation, start: scratch, task: rotation}
  - {name: student, loss: three-head, distill: {name: graded, teacher: teacher}}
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
