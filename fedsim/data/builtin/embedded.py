"""The data sets that ship with scikit-learn, and so need no download."""

from importlib.metadata import distribution

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.encoding.images import ImageEncoder, published_images
from fedsim.data.encoding.table_fitting import published_table

# Rounded mean and SD of each column over the published rows, for scaling under privacy.
BREAST_CANCER_CONSTANTS = {
    "mean radius": (14.13, 3.5),
    "mean texture": (19.29, 4.3),
    "mean perimeter": (91.97, 24.0),
    "mean area": (654.9, 350.0),
    "mean smoothness": (0.09636, 0.014),
    "mean compactness": (0.1043, 0.053),
    "mean concavity": (0.0888, 0.08),
    "mean concave points": (0.04892, 0.039),
    "mean symmetry": (0.1812, 0.027),
    "mean fractal dimension": (0.0628, 0.0071),
    "radius error": (0.4052, 0.28),
    "texture error": (1.217, 0.55),
    "perimeter error": (2.866, 2.0),
    "area error": (40.34, 45.0),
    "smoothness error": (0.007041, 0.003),
    "compactness error": (0.02548, 0.018),
    "concavity error": (0.03189, 0.03),
    "concave points error": (0.0118, 0.0062),
    "symmetry error": (0.02054, 0.0083),
    "fractal dimension error": (0.003795, 0.0026),
    "worst radius": (16.27, 4.8),
    "worst texture": (25.68, 6.1),
    "worst perimeter": (107.3, 34.0),
    "worst area": (880.6, 570.0),
    "worst smoothness": (0.1324, 0.023),
    "worst compactness": (0.2543, 0.16),
    "worst concavity": (0.2722, 0.21),
    "worst concave points": (0.1146, 0.066),
    "worst symmetry": (0.2901, 0.062),
    "worst fractal dimension": (0.08395, 0.018),
}


def _shipped(name: str, header_lines: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Read the values and labels in one of scikit-learn's files. Its loaders take over a second to import."""
    file = distribution("scikit-learn").locate_file(f"sklearn/datasets/data/{name}")
    rows = np.loadtxt(str(file), delimiter=",", skiprows=header_lines)
    return rows[:, :-1], rows[:, -1].astype(np.int64)


class BreastCancer:
    """The Wisconsin diagnostic breast cancer table, with malignant as the positive class."""

    name = "breast_cancer"

    def load(self, seed: int, clients: int | None) -> Dataset:
        values, benign = _shipped("breast_cancer.csv", header_lines=1)
        frame = pd.DataFrame(values, columns=list(BREAST_CANCER_CONSTANTS))
        # scikit-learn numbers the benign class 1; here the finding is the positive class.
        labels = 1 - benign
        classes = ("benign", "malignant")
        return published_table(
            self.name, frame, labels, classes, BREAST_CANCER_CONSTANTS, class_weights=(1.0, 1.7)
        )


class Digits:
    """Handwritten digits of 8 x 8 pixels."""

    name = "digits"

    def load(self, seed: int, clients: int | None) -> Dataset:
        values, labels = _shipped("digits.csv.gz")
        pixels = values.astype(np.uint8).reshape(-1, 8, 8)
        encoder = ImageEncoder(8, 8, full=16, mean=0.31, sd=0.38)
        return published_images(self.name, pixels, labels, tuple("0123456789"), encoder)
