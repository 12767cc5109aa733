description: LDAM, with class-balanced weights from the first decay on
extends: drw
stages:
  plain: {loss: ldam}
  reweight: {loss: {name: ldam, weights: cb}}
