extends: drs
stages.resample:
  loss: {name: "own_parts.py:RarityMargin", margin: 2}
  sampler: own_parts.py:Power
