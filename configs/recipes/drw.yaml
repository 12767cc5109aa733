description: Deferred re-weighting, with cross-entropy and then CS-CE
stages:
  - {name: plain, epochs: before-decay}
  - {name: reweight, epochs: after-decay, continues: true, loss: cs-ce}
