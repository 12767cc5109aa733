description: Mixup whose label favours the rarer class
extends: mixup
stages.train.mixing: remix
