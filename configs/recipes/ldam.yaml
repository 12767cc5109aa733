description: A larger margin for rarer classes, on a cosine head
stages:
  - {name: train, loss: ldam}
