# @package _global_
# EHMS at epsilon = 1: logistic regression. The optimizer, the clip and the rounds stay auto,
# since the best ones depend on the mechanism and on who adds the noise.
defaults:
  - override /dataset: ehms
  - override /model: logistic
  - override /privacy: gaussian
  - override /explain: none

central_epochs: 0

privacy:
  epsilon: 1
  trust: central
