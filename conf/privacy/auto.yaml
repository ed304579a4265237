# No privacy, until privacy.epsilon or privacy.noise_multiplier is given: that means Gaussian noise.
mechanism: auto
