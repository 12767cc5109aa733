description: Sigmoid loss weighted by the effective number of images
stages:
  - {name: train, loss: cb-sigmoid}
