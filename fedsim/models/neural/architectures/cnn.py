"""The convolutional networks of the privacy study and of NIID-Bench."""

from torch import nn


def mnist_cnn(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build the thesis's network for MNIST and Fashion-MNIST."""
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.Dropout2d(0.5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20 * (height // 4 - 3) * (width // 4 - 3), 50),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(50, n_outputs),
    )


def tanh_cnn(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build `mnist_cnn` for privacy: tanh keeps gradients small, and noise replaces dropout."""
    layers = mnist_cnn(input_shape, n_outputs).children()
    kept = [layer for layer in layers if not isinstance(layer, nn.Dropout | nn.Dropout2d)]
    return nn.Sequential(*(nn.Tanh() if type(layer) is nn.ReLU else layer for layer in kept))


def femnist_cnn(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build the thesis's network for FEMNIST."""
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 7, padding=3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), n_outputs),
    )


def lenet(input_shape: tuple[int, ...], n_outputs: int) -> nn.Module:
    """Build LeNet-5 with ReLU and max-pooling: NIID-Bench's network for grey and colour images."""
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * (height // 4 - 3) * (width // 4 - 3), 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, n_outputs),
    )
