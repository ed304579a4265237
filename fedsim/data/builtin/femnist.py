"""FEMNIST: handwritten characters, by writer (Caldas et al., 2018)."""

import io
import json
import mmap
import re
import string
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.data.builtin.download import Published, fetch, unlike_published
from fedsim.data.cache import cached, data_folder, sha256
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.images import ImageEncoder, published_images
from fedsim.errors import DataError, SettingsError
from fedsim.runtime.seeds import generator

FILE = "train-00000-of-00001.parquet"
URLS = (
    "https://huggingface.co/datasets/flwrlabs/femnist/resolve/"
    f"df739a2b09df2b5cc1ec93107659b9a9a8566487/data/{FILE}",
)
SHA256 = "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b"
CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
DEFAULT_WRITERS = 100
_ENCODER = ImageEncoder(28, 28, full=255, mean=0.5, sd=-0.5)  # the negative SD turns white paper to -1
_USERS = re.compile(rb'"users"\s*:\s*(\[[^\]]*\])')


class Femnist(Published):
    """The FEMNIST data set, with one site for each writer drawn.

    `path` is the parquet file, or a folder with that file or with LEAF's train and test folders.
    """

    name = "femnist"

    def load(self, seed: int, clients: int | None) -> Dataset:
        """Read the drawn writers from LEAF's files or the parquet file, which is downloaded if absent."""
        place = self.users_copy() or data_folder() / "femnist"
        for folder in (place, place / "data"):
            if any(folder.glob("train/*.json")) and not (place / FILE).is_file():
                return _load_leaf(folder, seed, clients)
        if self.path is None:
            fetch(self.name, place / FILE, URLS, SHA256)
        elif place.is_dir() and not (place / FILE).is_file():
            raise DataError(
                f"dataset.path={place} holds neither {FILE} nor LEAF's train/*.json and test/*.json."
            )
        file = place / FILE if place.is_dir() else place
        digest = sha256(file)
        read = cached(lambda: _read_parquet(file, digest, seed, clients), self.name, digest, seed, clients)
        if self.path is None and digest != SHA256:
            return replace(read, warnings=(*read.warnings, unlike_published(file)))
        return read


def _draw_writers(available: Iterable[str], seed: int, clients: int | None) -> list[str]:
    """Draw one writer for each client."""
    writers = sorted(set(available))
    if clients is not None and clients > len(writers):
        raise SettingsError(
            f"clients={clients} is too many: this copy of femnist has {len(writers)} writers. "
            f"Use at most clients={len(writers)}."
        )
    drawn = generator(seed, "writers").permutation(len(writers))[: clients or DEFAULT_WRITERS]
    return [writers[place] for place in sorted(drawn)]


def _read_parquet(file: Path, digest: str, seed: int, clients: int | None) -> Dataset:
    """Read the drawn writers' images from the parquet file. A tenth of each one's are test rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    try:
        with pq.ParquetFile(file) as parquet:
            index = parquet.read(["writer_id", "character"]).to_pandas()
            writers = _draw_writers(index["writer_id"].unique(), seed, clients)
            chosen = index["writer_id"].isin(writers).to_numpy()
            images, start = [], 0
            for batch in parquet.iter_batches(8192, columns=["image"]):
                encoded = batch["image"].filter(pa.array(chosen[start : start + len(batch)])).field("bytes")
                images += [
                    np.asarray(Image.open(io.BytesIO(image)).convert("L")) for image in encoded.to_pylist()
                ]
                start += len(batch)
        pixels = np.stack(images).reshape(len(images), 28, 28)
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DataError(
            f"{file} is damaged, or lacks FEMNIST's columns image, writer_id and character ({error}). "
            f"Replace it with {URLS[0]}."
        ) from error
    sites = np.searchsorted(writers, index["writer_id"][chosen].to_numpy(str))
    test = np.zeros(len(sites), bool)
    for site in range(len(writers)):
        writer_rows = generator(seed, "writer's test rows", site).permutation(np.flatnonzero(sites == site))
        test[writer_rows[max(len(writer_rows) * 9 // 10, 1) :]] = True
    labels, ids = index["character"].to_numpy()[chosen], np.flatnonzero(chosen)
    by_writer = {"sites": sites, "site_names": tuple(writers), "test": test}
    return published_images(
        "femnist", pixels, labels, CLASSES, _ENCODER, ids=ids, file_sha256=digest, **by_writer
    )


def _load_leaf(folder: Path, seed: int, clients: int | None) -> Dataset:
    """Draw writers from LEAF's JSON files, and load those files that hold them."""
    users = {
        file: _leaf_users(file)
        for part in ("train", "test")
        for file in sorted(folder.glob(f"{part}/*.json"))
    }
    if not any(file.parent.name == "test" for file in users):
        raise DataError(
            f"{folder} has LEAF's train folder, and no test/*.json beside it. Add the test folder."
        )
    trained = (user for file, names in users.items() if file.parent.name == "train" for user in names)
    writers = _draw_writers(trained, seed, clients)
    files = [file for file, names in users.items() if not set(names).isdisjoint(writers)]
    key = [(file.parent.name, sha256(file)) for file in files]
    return cached(lambda: _read_leaf(files, writers), "leaf", key, writers)


def _leaf_damage(file: Path, error: Exception) -> DataError:
    """Make the error for a LEAF file that cannot be read."""
    return DataError(
        f"{file} is damaged, or is not one of LEAF's FEMNIST files ({error!r}). Replace or remove it."
    )


def _leaf_users(file: Path) -> list[str]:
    """A file's writers, without parsing its images."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            match = _USERS.search(content)
            if match is None:
                raise ValueError("it lists no users")
            return [str(user) for user in json.loads(match[1])]
    except (OSError, ValueError) as error:
        raise _leaf_damage(file, error) from error


def _read_leaf(files: list[Path], writers: list[str]) -> Dataset:
    """Read these writers' images from LEAF's JSON files, with LEAF's own split."""
    images, labels, sites, test = [], [], [], []
    for file in files:
        try:
            by_user = json.loads(file.read_bytes())["user_data"]
            for site, writer in enumerate(writers):
                if writer in by_user:
                    y = np.array(by_user[writer]["y"], np.int64)
                    x = np.array(by_user[writer]["x"], np.float32).reshape(len(y), 28, 28)
                    if not ((x >= 0) & (x <= 1)).all():
                        raise ValueError("pixels lie outside 0 to 1")
                    images.append(np.rint(x * 255).astype(np.uint8))
                    labels.append(y)
                    sites += [site] * len(y)
                    test += [file.parent.name == "test"] * len(y)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _leaf_damage(file, error) from error
    by_writer = {"sites": np.array(sites, np.int64), "site_names": tuple(writers), "test": np.array(test)}
    return published_images(
        "femnist", np.concatenate(images), np.concatenate(labels), CLASSES, _ENCODER, **by_writer
    )
