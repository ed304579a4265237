# One full-batch step a turn, as in Tomé's thesis.
name: sgd
lr: 0.1
batch_size: null
momentum: 0.0
weight_decay: 0.0
decay: 0.995
