"""Grey images, scaled by public constants."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fedsim.data.dataset import Dataset
from fedsim.errors import DataError
from fedsim.tasks.classification import Classification
from fedsim.tasks.task import Task


@dataclass(frozen=True)
class ImageEncoder:
    """Scales images as (pixel / full - mean) / sd. Nothing is fitted, so it is its own preparation."""

    height: int
    width: int
    full: float
    mean: float
    sd: float

    private_not_covered = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, self.height, self.width)

    def encode(self, rows: Any) -> np.ndarray:
        """Check the images' shape, and scale their pixels."""
        pixels = np.asarray(rows)
        shapes = ((self.height, self.width), self.input_shape, (self.height * self.width,))
        if pixels.shape[1:] not in shapes or pixels.dtype.kind not in "biuf":
            raise DataError(
                f"The model takes an array of images, of shape (rows, {self.height}, {self.width}) with "
                f"pixels from 0 to {self.full:g}, and got {pixels.dtype} values of shape {pixels.shape}."
            )
        inputs = pixels.astype(np.float32, order="C").reshape(len(pixels), *self.input_shape)
        inputs /= np.float32(self.full)
        inputs -= np.float32(self.mean)
        inputs /= np.float32(self.sd)
        return inputs

    def to_columns(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), self.height * self.width)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "image", **asdict(self)}

    def fit(self, rows: np.ndarray) -> "ImageEncoder":
        return self

    def display(self, rows: np.ndarray) -> np.ndarray:
        return self.to_columns(rows).astype(np.float32) / np.float32(self.full)


def published_images(
    name: str,
    images: np.ndarray,
    labels: np.ndarray,
    classes: tuple[str, ...],
    encoder: ImageEncoder,
    **rest: Any,
) -> Dataset:
    """Make a built-in data set of images, after checking its labels."""
    if len(labels) != len(images) or not len(labels) or not 0 <= labels.min() <= labels.max() < len(classes):
        raise DataError(
            f"The files of {name} are damaged: each image needs one label, from 0 to {len(classes) - 1}. "
            "Get a new copy."
        )
    return image_dataset(name, images, labels.astype(np.int64), Classification(classes), encoder, **rest)


def image_dataset(
    name: str, images: np.ndarray, targets: np.ndarray, task: Task, encoder: ImageEncoder, **rest: Any
) -> Dataset:
    """Make a data set of grey images, with a feature for each pixel."""
    return Dataset(
        name=name,
        rows=images,
        targets=targets,
        task=task,
        features=tuple(f"pixel_{y}_{x}" for y in range(encoder.height) for x in range(encoder.width)),
        preparation=encoder,
        image_shape=(encoder.height, encoder.width),
        pixel_scaling=(encoder.mean, encoder.sd),
        **{"ids": np.arange(len(targets), dtype=np.int64), **rest},
    )
