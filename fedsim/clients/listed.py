"""The modules whose queries a study can ask. To import one adds its queries to the closed list."""

from fedsim.clients import (
    centring,
    explanations,
    glm_preparation,
    glm_sums,
    group_sizes,
    magnitudes,
    private_glm,
    private_scaling,
    scaling,
    target,
)

__all__ = [
    "centring",
    "explanations",
    "glm_preparation",
    "glm_sums",
    "group_sizes",
    "magnitudes",
    "private_glm",
    "private_scaling",
    "scaling",
    "target",
]
