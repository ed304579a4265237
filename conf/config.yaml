# Every key of a run; docs/reference.md describes them.
# "auto" takes what suits the data set, the model and the privacy settings.
defaults:
  - _self_
  - dataset: breast_cancer
  - partition: auto
  - model: auto
  - strategy: fedavg
  - personal: none
  - attack: none
  - compression: none
  - optimizer: auto
  - privacy: auto
  - explain: default

clients: auto
participation: auto
sampling: auto
dropout: 0.0
stragglers: 0.0
rounds: auto
local_epochs: auto
central_epochs: auto
folds: auto
split: random
metric: auto
threshold: 0.5
patience: auto
stop_on: validation
validation: 0.0
target_score: null
balance_classes: auto
alone: auto
table_one: auto
start: null
warmup: 0
seed: 0

engine: local
ray_address: null
device: cpu
fast: true
report: true
workers: null
output: outputs

hooks: null
on_round: null

# These keys live here, so that all their options have them, a user's own included.
attack:
  share: auto

compression:
  error_feedback: auto

optimizer:
  name: auto
  lr: auto
  batch_size: auto
  momentum: auto
  weight_decay: auto
  decay: auto
  keep_state: true

privacy:
  mechanism: auto
  epsilon: null
  noise_multiplier: null
  delta: 1.0e-5
  clip: auto
  quantile: auto
  unit: record
  neighbours: replace
  trust: local
  colluding: 0
  half_weight: auto
  accounting: tight
  preprocessing: private
  noise_source: auto
  audit: false

explain:
  enabled: true
  method: expected_gradients
  samples: auto
  background: auto
  rows: auto
  floors: auto
  seeds: 3
  faithfulness: auto
  every: null
  mend: false
  private_importance: false
  show_rows: auto
