description: The comparison and ablation of Gong (2024), as far as its text names them
rows:
  - {recipe: ce}
  - title: ce with the paper's schedule
    recipe: ce
    set: {schedule.factor: 0.1, optimizer.weight_decay: 5.0e-4}
  - {recipe: focal}
  - {recipe: cb-focal}
  - {recipe: ldam-drw}
  - {recipe: bbn}
  - {recipe: ssd}
  - {recipe: bkd}
  - {recipe: dive}
  - {recipe: three-head}
  - {recipe: graded-distillation-no-pretraining}
  - {recipe: graded-distillation}
  - title: graded-distillation at temperature 5
    recipe: graded-distillation
    set: {stages.student.distill.temperature: 5}
