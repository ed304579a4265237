# The keys of all built-in models, so that one sweep can cross them. Each takes those that it knows.
_target_: auto
hidden: auto
dropout: auto
activation: auto
init: auto
channels: auto
normalise: auto
components: auto
drawings: auto
l2: auto
mean: auto
std: auto
depth: auto
rate: auto
min_leaf: auto
min_gain: auto
bins: auto
