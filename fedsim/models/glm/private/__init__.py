"""A GLM under privacy: estimates from noised sums, with intervals that include the noise."""
