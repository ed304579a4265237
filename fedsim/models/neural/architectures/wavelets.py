"""The scattering transform of Bruna and Mallat, with kymatio's filters and output (J = 2, L = 8).

Images are small, so Fourier transforms are matrix products along one axis at a time, with the batch as the
last axis and real and imaginary parts as an axis of two. That is a little faster than torch's FFT,
and keeps every tensor real.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

ANGLES = 8
SHRINK = 4
"""2 ** J: input pixels for each output pixel, along an axis."""
_CHUNK_ROWS = 32
_MODULUS_FLOOR = 1e-6  # Keeps the modulus differentiable where the image is blank.


class Scattering(nn.Module):
    """The scattering transform of a batch of images.

    (n, colours, h, w) -> (n, colours * channels, h // 4, w // 4): 17 channels at order 1, 81 at order 2.

    Inputs are first mapped back to pixels by `x * std + mean`.
    """

    def __init__(self, height: int, width: int, order: int, mean: float, std: float) -> None:
        super().__init__()
        self.size, self.order, self.mean, self.std = (height, width), order, mean, std
        padded = ((height // SHRINK + 2) * SHRINK, (width // SHRINK + 2) * SHRINK)
        rows, columns = padded[0] - height, padded[1] - width
        self.padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        self.fine, self.coarse = _Wavelets(padded, scale=0), _Wavelets(padded, scale=1)
        self.average_fine, self.average_coarse = _Average(padded, stride=1), _Average(padded, stride=2)

    def extra_repr(self) -> str:
        return f"size={self.size}, order={self.order}, mean={self.mean}, std={self.std}"

    def forward(self, x: Tensor) -> Tensor:
        images = functional.pad(x * self.std + self.mean, self.padding, "reflect").flatten(0, 1)
        parts = [self._scatter(part.permute(1, 2, 0).contiguous()) for part in images.split(_CHUNK_ROWS)]
        return torch.cat(parts).unflatten(0, x.shape[:2]).flatten(1, 2)

    def _scatter(self, images: Tensor) -> Tensor:
        """Transform grey images (h, w, n) into coefficients (n, channels, h // 4, w // 4)."""
        count = images.shape[-1]
        fine = self.fine(images)
        paths = [self.average_fine(images), self.average_fine(fine), self.average_coarse(self.coarse(images))]
        if self.order == 2:
            second = self.average_coarse(self.coarse(fine))
            paths.append(second.unflatten(2, (ANGLES, ANGLES, count)).transpose(2, 3).flatten(2))
        return torch.cat(paths, dim=2).unflatten(2, (-1, count)).permute(3, 2, 0, 1)


class _Constants(nn.Module):
    """A module with constant arrays, which are not among its weights."""

    def keep(self, **arrays: np.ndarray) -> None:
        """Register arrays as float32 buffers that are not stored."""
        for name, array in arrays.items():
            tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32))
            tensor[tensor.abs() < 1e-12] = 0  # Denormal products are slow.
            self.register_buffer(name, tensor, persistent=False)


class _Wavelets(_Constants):
    """|image * wavelet| for each angle, at every (2 ** scale)-th pixel: (h, w, n) -> (h', w', angles * n)."""

    down: Tensor
    across: Tensor
    filters: Tensor
    back_across: Tensor
    back_down: Tensor

    def __init__(self, padded: tuple[int, int], scale: int) -> None:
        super().__init__()
        self.stride = stride = 2**scale
        height, width = self.shape = (padded[0] // stride, padded[1] // stride)
        spectra = np.stack([_morlet_spectrum(padded, scale, angle) for angle in range(ANGLES)])
        # Skipping pixels averages the frequencies that alias to each other.
        aliased = spectra.reshape(ANGLES, stride, height, stride, width) / stride**2
        filters = np.einsum("lahbw,pq->hwplabq", aliased, np.eye(2))
        self.keep(
            down=np.einsum("pkqx->kpqx", _fourier(padded[0]))[:, :, 0].reshape(-1, padded[0]),
            across=np.einsum("pkqx->kpqx", _fourier(padded[1])).reshape(2 * padded[1], -1),
            filters=filters.reshape(height * width, 2 * ANGLES, -1),
            back_across=np.einsum("pkqx->qxkp", _fourier(width)).reshape(2 * width, -1) / width,
            back_down=np.einsum("pkqx->qxkp", _fourier(height)).reshape(2 * height, -1) / height,
        )

    def forward(self, images: Tensor) -> Tensor:
        """Filter the images in the Fourier domain, subsample them, and take the modulus."""
        (height, width), stride, count = self.shape, self.stride, images.shape[-1]
        spectrum = _multiply_stack(self.across, (self.down @ images.flatten(1)).view(len(images), -1, count))
        aliases = spectrum.view(stride, height, stride, width, -1).permute(1, 3, 0, 2, 4)
        filtered = self.filters @ aliases.reshape(height * width, -1, count)
        waves = _multiply_stack(self.back_across, filtered.view(height, 2 * width, -1))
        real, imaginary = (self.back_down @ waves.view(2 * height, -1)).view(2, height, width, -1)
        floor = real.new_tensor(_MODULUS_FLOOR**2)
        return torch.addcmul(floor, real, real).addcmul_(imaginary, imaginary).sqrt_()


class _Average(_Constants):
    """The Gaussian mean around each output pixel, for maps that hold every `stride`-th pixel."""

    down: Tensor
    across: Tensor

    def __init__(self, padded: tuple[int, int], stride: int) -> None:
        super().__init__()
        self.keep(down=_averaging(padded[0], stride), across=_averaging(padded[1], stride))

    def forward(self, maps: Tensor) -> Tensor:
        return _multiply_stack(self.across, (self.down @ maps.flatten(1)).view(-1, *maps.shape[1:]))


def _multiply_stack(matrix: Tensor, stack: Tensor) -> Tensor:
    """Multiply every matrix of a stack by `matrix`, from the left."""
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


def _fourier(size: int) -> np.ndarray:
    """Give the DFT as a real array, indexed (output part, frequency, input part, position)."""
    matrix = np.fft.fft(np.eye(size))
    return np.array([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]]).transpose(0, 2, 1, 3)


def _periods(size: int) -> np.ndarray:
    """Give the positions over five periods, (5, size): filters wrap around the padded image."""
    return np.arange(-2 * size, 3 * size).reshape(5, size)


def _morlet_spectrum(padded: tuple[int, int], scale: int, angle: int) -> np.ndarray:
    """Compute the Fourier transform of the Morlet wavelet at this scale and angle."""
    sigma, frequency, slant = 0.8 * 2**scale, 0.75 * np.pi / 2**scale, 4 / ANGLES
    theta = (ANGLES // 2 - 1 - angle) * np.pi / ANGLES
    row, column = _periods(padded[0])[:, :, None, None], _periods(padded[1])
    along = row * np.cos(theta) + column * np.sin(theta)
    athwart = column * np.cos(theta) - row * np.sin(theta)
    bell = np.exp(-(along**2 + (slant * athwart) ** 2) / (2 * sigma**2)) * slant / (2 * np.pi * sigma**2)
    wave, envelope = (bell * np.exp(1j * frequency * along)).sum((0, 2)), bell.sum((0, 2))
    return np.fft.fft2(wave - wave.sum() / envelope.sum() * envelope).real


def _averaging(size: int, stride: int) -> np.ndarray:
    """Build one axis of the low-pass filter, as a matrix that also drops the padding's pixels."""
    sigma = 0.4 * SHRINK
    bell = np.exp(-(_periods(size) ** 2) / (2 * sigma**2)).sum(0) / (np.sqrt(2 * np.pi) * sigma)
    kept = size // stride
    spectrum = np.fft.fft(bell).real[np.fft.ifftshift(np.arange(kept) - kept // 2)]
    pixels = np.arange(1, size // SHRINK - 1) * (SHRINK // stride)
    return np.fft.ifft(spectrum).real[pixels[:, None] - np.arange(kept)]
