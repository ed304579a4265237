"""MNIST and Fashion-MNIST, in torchvision's layout."""

import gzip
import hashlib
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedsim.data.builtin.download import Published, fetch, unlike_published
from fedsim.data.cache import cached, data_folder, sha256
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.images import ImageEncoder, published_images
from fedsim.errors import DataError
from fedsim.validation import flag

FILES = (
    "train-images-idx3-ubyte",
    "t10k-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-labels-idx1-ubyte",
)
_WANTED = ", ".join(FILES) + " (plain or .gz)"


@dataclass(frozen=True)
class Mnist(Published):
    """The MNIST data set. With `scale=False` the model gets pixels from 0 to 1."""

    scale: bool = True

    name = "mnist"
    torchvision_name = "MNIST"
    home = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    mirrors: ClassVar[tuple[str, ...]] = (home,)
    # For each of FILES: the MD5 of its .gz, as torchvision lists it, and the start of its content's SHA-256.
    checksums: ClassVar[tuple[tuple[str, str], ...]] = (
        ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "ba891046e6505d7a"),
        ("9fb629c4189551a2d022fa330f9573f3", "0fa7898d509279e4"),
        ("d53e105ee54ea40749a09fcbcd1e9432", "65a50cbbf4e906d7"),
        ("ec29112dd5afa0611ce80d1b7f02629c", "ff7bcfd416de3373"),
    )
    classes: ClassVar[tuple[str, ...]] = tuple("0123456789")
    encoder = ImageEncoder(28, 28, full=255, mean=0.1307, sd=0.3081)

    def __post_init__(self) -> None:
        super().__post_init__()
        flag("dataset.scale", self.scale)

    def load(self, seed: int, clients: int | None) -> Dataset:
        files = self._users_files(root) if (root := self.users_copy()) else self._downloaded()
        return cached(lambda: self._read(files), self.name, self.scale, self.path, *map(sha256, files))

    def _users_files(self, root: Path) -> list[Path]:
        """Find the four files in the user's folder."""
        for folder in (root, root / "raw", root / self.torchvision_name / "raw"):
            if files := _files_in(folder):
                return files
        raise DataError(f"dataset.path must be a folder that holds {_WANTED}, and {root} is not.")

    def _downloaded(self) -> list[Path]:
        """Give the four files in the data folder, after downloading those that are absent."""
        raw = data_folder() / self.torchvision_name / "raw"
        remedy = f"Put {_WANTED} from {self.home} into {raw}, or name their folder with dataset.path=."
        for name, (md5, _) in zip(FILES, self.checksums, strict=True):
            if not (raw / name).is_file():
                urls = [f"{mirror}{name}.gz" for mirror in self.mirrors]
                fetch(self.name, raw / f"{name}.gz", urls, f"md5:{md5}", remedy)
        return _files_in(raw)

    def _read(self, files: list[Path]) -> Dataset:
        """Make the data set from the four IDX files, and warn of any that is not the published one."""
        arrays, digests = zip(*map(_read_idx, files, [(28, 28), (28, 28), (), ()]), strict=True)
        train, test, labels = arrays[0], arrays[1], np.concatenate(arrays[2:])
        warnings = tuple(
            unlike_published(file)
            for file, digest, (_, published) in zip(files, digests, self.checksums, strict=True)
            if self.path is None and not digest.startswith(published)
        )
        is_test = np.repeat([False, True], [len(train), len(test)])
        encoder = self.encoder if self.scale else replace(self.encoder, mean=0.0, sd=1.0)
        return published_images(
            self.name,
            np.concatenate([train, test]),
            labels,
            self.classes,
            encoder,
            test=is_test,
            warnings=warnings,
        )


class FashionMnist(Mnist):
    name = "fashion_mnist"
    torchvision_name = "FashionMNIST"
    home = "https://github.com/zalandoresearch/fashion-mnist"
    mirrors = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",)
    checksums = (
        ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "c59f468a2f672dc8"),
        ("bef4ecab320f06d8554ea6380940ec79", "5b4141f0afbad91e"),
        ("25c81989df183df01b3e8a0aad5dffbe", "bad3541b69d91243"),
        ("bb300cfdad3c16e7a12a480ee83cd310", "0402a96d92fd2663"),
    )
    classes = (
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    )
    encoder = ImageEncoder(28, 28, full=255, mean=0.5, sd=0.5)


def _files_in(folder: Path) -> list[Path]:
    """Give the four files if this folder has them all, and else none."""
    files = [folder / name if (folder / name).is_file() else folder / f"{name}.gz" for name in FILES]
    return files if all(file.is_file() for file in files) else []


def _read_idx(file: Path, item_shape: tuple[int, ...]) -> tuple[np.ndarray, str]:
    """Read an IDX file, and give its items and its SHA-256.

    Importing torchvision would take longer than reading all four files.
    """
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        magic, count, *shape = np.frombuffer(content, ">u4", 2 + len(item_shape)).tolist()
        if (magic, *shape) != (0x801 + len(item_shape), *item_shape):
            raise ValueError("wrong header")
        items = np.frombuffer(content, np.uint8, offset=8 + 4 * len(shape)).reshape(count, *shape)
        return items, hashlib.sha256(content).hexdigest()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{file} is damaged ({error}). Delete it and run again, or replace it.") from error
