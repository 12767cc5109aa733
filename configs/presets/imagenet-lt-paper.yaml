# As in the text of Zhang et al. (2021).
extends: imagenet-lt
epochs: 90
schedule: {milestones: [30, 60, 80]}
augment: {jitter: 0}
