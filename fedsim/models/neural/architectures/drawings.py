"""Random images that stand in for public data: they come from no row, so they cost no privacy."""

import numpy as np

_CURVE_POINTS = 32


def strokes(count: int, height: int, width: int, draws: np.random.Generator) -> np.ndarray:
    """Draw images of one to three Bézier curves, light on black, like handwritten characters."""
    t = np.linspace(0, 1, _CURVE_POINTS)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3])
    curves = bernstein @ draws.normal(size=(count, 3, 4, 2))
    drawn = np.arange(3) < draws.integers(1, 4, (count, 1))
    points = np.where(drawn[:, :, None, None], curves, curves[:, :1]).reshape(count, -1, 2)
    side = min(height, width)
    points *= draws.uniform(0.57, 0.71, (count, 1, 1)) * side / np.ptp(points, axis=1).max(1)[:, None, None]
    points += (np.array([height, width]) - 1) / 2 - points.mean(axis=1, keepdims=True)
    pen = draws.uniform(0.021, 0.046, (count, 1, 1)) * side

    down = np.square(points[:, :, :1] - np.arange(height), dtype=np.float32)
    across = np.square(points[:, :, 1:] - np.arange(width), dtype=np.float32)
    nearest = np.full((count, height, width), np.inf, np.float32)
    for point in range(points.shape[1]):
        np.minimum(nearest, down[:, point, :, None] + across[:, point, None, :], out=nearest)
    return np.clip(pen + 0.7 - np.sqrt(nearest), 0, 1).astype(np.float32)


def shapes(count: int, height: int, width: int, draws: np.random.Generator) -> np.ndarray:
    """Draw images of a filled, textured shape with a wavy outline, as high or wide as the image."""
    from scipy.ndimage import gaussian_filter

    def field(blur: float) -> np.ndarray:
        """Draw blurred Gaussian noise with an SD of 1."""
        smooth = gaussian_filter(draws.standard_normal((count, height, width), np.float32), blur, axes=(1, 2))
        return smooth / smooth.std()

    def level(low: float, high: float) -> np.ndarray:
        return draws.uniform(low, high, (count, 1, 1))

    extent = draws.uniform(0.25, 1, (count, 2, 1, 1))
    extent[np.arange(count), draws.integers(2, size=count)] = 1
    down, across = (
        np.linspace(-1, 1, height)[:, None] / extent[:, 0],
        np.linspace(-1, 1, width) / extent[:, 1],
    )
    side = min(height, width)
    inside = np.clip((0.93 - (down**4 + across**4) ** 0.25 + 0.22 * field(side / 9)) * 12 + 0.5, 0, 1)
    texture = level(0.3, 0.9) + level(0, 0.2) * field(side / 14) + level(0, 0.13) * field(0.6)
    return (inside * texture.clip(0, 1)).astype(np.float32)


DRAWINGS = {"strokes": strokes, "shapes": shapes}
