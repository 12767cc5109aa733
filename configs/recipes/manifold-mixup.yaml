description: Mixup of the pooled features
extends: mixup
stages.train.mixing: manifold-mixup
