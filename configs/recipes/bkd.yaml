description: Distillation with the teacher's probabilities re-weighted towards rare classes
extends: kd
stages.student.distill: bkd
