description: The tables of Zhang et al. (2021), and of the gallery that comes with its code
rows:
  - {recipe: ce}
  - {recipe: cs-ce}
  - {recipe: sqrt-cs-ce}
  - {recipe: focal}
  - {recipe: cb-focal}
  - {recipe: cb-ce}
  - {recipe: label-smoothing}
  - {recipe: label-aware-smoothing}
  - {recipe: ldam}
  - {recipe: cdt}
  - {recipe: balanced-softmax}
  - {recipe: seql}
  - {recipe: over-sampling}
  - {recipe: under-sampling}
  - {recipe: class-balanced}
  - {recipe: square-root}
  - {recipe: progressive}
  - {recipe: bbn-sampling}
  - {recipe: mixup}
  - {recipe: manifold-mixup}
  - {recipe: remix}
  - {recipe: mixup-finetune}
  - title: manifold mixup + fine-tuning
    recipe: mixup-finetune
    set: {stages.mixup.mixing: manifold-mixup}
  - title: DRW + CS-CE
    recipe: drw
  - title: DRW + focal
    recipe: drw
    set: {stages.plain.loss: focal, stages.reweight.loss: {name: focal, weights: cs}}
  - title: DRW + CB-focal
    recipe: drw
    set: {stages.plain.loss: {name: focal, gamma: 1}, stages.reweight.loss: cb-focal}
  - title: DRW + CB-CE
    recipe: drw
    set: {stages.reweight.loss: cb-ce}
  - title: DRW + label smoothing
    recipe: drw
    set: {stages.reweight.loss: label-smoothing}
  - title: DRW + label-aware smoothing
    recipe: drw
    set: {stages.reweight.loss: label-aware-smoothing}
  - title: DRW + CDT
    recipe: drw
    set: {stages.reweight.loss: cdt}
  - title: DRW + balanced softmax
    recipe: drw
    set: {stages.reweight.loss: balanced-softmax}
  - title: DRW + LDAM
    recipe: ldam-drw
  - title: DRW + influence-balanced
    recipe: influence-balanced
  - title: DRS + class-balanced
    recipe: drs
    set: {stages.resample.sampler: class-balanced}
  - title: DRS + square-root
    recipe: drs
    set: {stages.resample.sampler: square-root}
  - title: DRS + progressive
    recipe: drs
    set: {stages.resample.sampler: progressive}
  - title: DRS + CAM-based class-balanced
    recipe: cam-drs
    set: {stages.resample.sampler: class-balanced}
  - title: DRS + CAM-based square-root
    recipe: cam-drs
    set: {stages.resample.sampler: square-root}
  - title: DRS + CAM-based progressive
    recipe: cam-drs
    set: {stages.resample.sampler: progressive}
  - {recipe: tau-norm}
  - {recipe: crt}
  - {recipe: lws}
  - {recipe: dive}
  - title: mixup + cs-ce
    recipe: mixup
    set: {stages.train.loss: cs-ce}
  - title: mixup + balanced-softmax
    recipe: mixup
    set: {stages.train.loss: balanced-softmax}
  - title: mixup + class-balanced
    recipe: mixup
    set: {stages.train.sampler: class-balanced}
  - title: mixup + progressive
    recipe: mixup
    set: {stages.train.sampler: progressive}
  - title: manifold-mixup + cs-ce
    recipe: manifold-mixup
    set: {stages.train.loss: cs-ce}
  - title: manifold-mixup + balanced-softmax
    recipe: manifold-mixup
    set: {stages.train.loss: balanced-softmax}
  - title: manifold-mixup + class-balanced
    recipe: manifold-mixup
    set: {stages.train.sampler: class-balanced}
  - title: manifold-mixup + progressive
    recipe: manifold-mixup
    set: {stages.train.sampler: progressive}
  - title: remix + cs-ce
    recipe: remix
    set: {stages.train.loss: cs-ce}
  - title: remix + balanced-softmax
    recipe: remix
    set: {stages.train.loss: balanced-softmax}
  - title: remix + class-balanced
    recipe: remix
    set: {stages.train.sampler: class-balanced}
  - title: remix + progressive
    recipe: remix
    set: {stages.train.sampler: progressive}
  - title: mixup + bbn-sampling
    recipe: mixup
    set: {stages.train.sampler: bbn-sampling}
  - {recipe: bbn}
  - {recipe: bag-of-tricks}
