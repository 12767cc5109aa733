# As in the text of Zhang et al. (2021).
extends: inat2018
epochs: 90
schedule: {milestones: [30, 60, 80]}
