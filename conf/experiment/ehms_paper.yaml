# @package _global_
# The SHAP study as Trindade et al. ran it. Stopping on the test fold flatters the scores.
defaults:
  - override /dataset: ehms
  - override /partition: nonuni

stop_on: test

model:
  init: torch

partition:
  separate_test_draw: true

explain:
  method: gradient
  samples: 200
  floors: false
