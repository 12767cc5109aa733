description: Ordinary distillation from a cross-entropy teacher
stages:
  - {name: teacher}
  - {name: student, start: scratch, distill: {name: kd, teacher: teacher}}
