import gzip
import hashlib
import importlib.util
import io
import json
import os
import socket
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import datasets

from fedsim.clients.private_scaling import private_encoder
from fedsim.data.builtin import download, ehms, embedded, femnist, mnist
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.errors import DataError, SettingsError


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder and its loopback address, with downloads allowed into an empty data folder."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("FEDSIM_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FEDSIM_OFFLINE")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def ehms_bytes(rows=20):
    frame = pd.DataFrame(np.random.default_rng(0).random((rows, 35)), columns=list(ehms.CONSTANTS))
    return frame.assign(Label=np.arange(rows) % 2).to_csv(index=False).encode()


def test_a_download_is_checked_and_tries_the_next_address(served, monkeypatch, tmp_path):
    folder, url = served
    (folder / "good").write_bytes(ehms_bytes())
    (folder / "other").write_bytes(ehms_bytes(21))
    monkeypatch.setattr(ehms, "SHA256", hashlib.sha256(ehms_bytes()).hexdigest())
    monkeypatch.setattr(ehms, "URLS", (url + "absent", url + "other"))
    with pytest.raises(DataError, match=f"404.*wrong checksum.*save it as .*{ehms.FILE}"):
        ehms.Ehms().load(0, None)
    assert not list((tmp_path / "data" / "ehms").iterdir())
    monkeypatch.setattr(ehms, "URLS", (url + "absent", url + "good"))
    assert len(ehms.Ehms().load(0, None)) == 20
    (folder / "good").unlink()
    assert "not the published file" not in str(ehms.Ehms().load(0, None).warnings)
    (tmp_path / "data/ehms" / ehms.FILE).write_bytes(ehms_bytes().replace(b"0.6", b"0.7", 1))
    assert "not the published file" in str(ehms.Ehms().load(0, None).warnings)


@pytest.mark.parametrize("source", [ehms.Ehms, mnist.Mnist, mnist.FashionMnist, femnist.Femnist])
def test_offline_and_wrong_paths_say_what_to_put_where(source, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_DATA", str(tmp_path))
    with pytest.raises(DataError, match="FEDSIM_OFFLINE") as raised:
        source().load(0, None)
    assert str(tmp_path) in str(raised.value)
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(DataError, match=r"dataset\.path"):
            source(path).load(0, None)


def test_a_file_is_parsed_once_and_never_served_stale(tmp_path):
    file = tmp_path / "copy.csv"
    file.write_bytes(ehms_bytes())
    first = ehms.Ehms(file).load(0, None)
    assert ehms.Ehms(file).load(1, None) is first
    file.write_bytes(ehms_bytes().replace(b"0.6", b"0.7", 1))
    assert ehms.Ehms(file).load(0, None).checksum != first.checksum
    file.write_bytes(ehms_bytes()[:-300])
    with pytest.raises(DataError, match="damaged"):
        ehms.Ehms(file).load(0, None)


def test_a_download_follows_the_umask(served, tmp_path):
    (served[0] / "file").write_bytes(b"rows")
    before = os.umask(0o002)
    try:
        got = download.fetch(
            "rows", tmp_path / "data/got", [served[1] + "file"], hashlib.sha256(b"rows").hexdigest()
        )
        (tmp_path / "plain").touch()
    finally:
        os.umask(before)
    assert got.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_server_that_stalls_is_given_up(served, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(mnist.Mnist, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        with pytest.raises(DataError, match=r"timed out.*Put train-images"):
            mnist.Mnist().load(0, None)


def test_a_proxy_that_cannot_be_used_is_named_as_the_cause(served, monkeypatch, tmp_path):
    if importlib.util.find_spec("socks"):
        pytest.skip("needs a Python without PySocks")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", served[1].replace("http", "socks5"))
    with pytest.raises(DataError, match="SOCKS") as raised:
        download.fetch("rows", tmp_path / "data/got", [served[1] + "file"], "0" * 64)
    assert "checksum" not in str(raised.value)


def test_mnists_checksums_are_torchvisions():
    from torchvision.datasets import MNIST, FashionMNIST

    for ours, theirs in ((mnist.Mnist, MNIST), (mnist.FashionMnist, FashionMNIST)):
        listed = {f"{name}.gz": md5 for name, (md5, _) in zip(mnist.FILES, ours.checksums, strict=True)}
        assert listed == dict(theirs.resources) and ours.mirrors[0] in theirs.mirrors


@pytest.mark.parametrize("source", [ehms.Ehms, mnist.Mnist, mnist.FashionMnist])
def test_the_published_files_pass_their_checksums(source, real_data):
    assert not any("published" in each and "far" not in each for each in source().load(0, None).warnings)


def test_mnist_is_downloaded_and_checked_whenever_it_is_read(served, monkeypatch, tmp_path):
    folder, url = served
    images = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
    labels = np.arange(5, dtype=np.uint8)
    resources = []
    for name, array in zip(mnist.FILES, (images[:3], images[3:], labels[:3], labels[3:]), strict=True):
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / f"{name}.gz").write_bytes(content := gzip.compress(header + array.tobytes()))
        resources.append(
            (hashlib.md5(content).hexdigest(), hashlib.sha256(gzip.decompress(content)).hexdigest())
        )
    monkeypatch.setattr(mnist.Mnist, "mirrors", [url])
    monkeypatch.setattr(mnist.Mnist, "checksums", [*resources[:3], ("0" * 32, "")])
    for _ in range(2):
        with pytest.raises(DataError, match=r"Cannot download mnist.*Put train-images"):
            mnist.Mnist().load(0, None)
    monkeypatch.setattr(mnist.Mnist, "checksums", resources)
    for data in (mnist.Mnist().load(0, None), mnist.Mnist(folder).load(0, None)):
        assert np.array_equal(data.rows, images) and data.test.tolist() == [False] * 3 + [True] * 2
    encoder = encoder_from_json(data.fit_encoder(np.arange(3)).to_json())
    np.testing.assert_allclose(encoder.encode(images)[:, 0], (images / 255 - 0.1307) / 0.3081, atol=1e-5)
    assert not mnist.Mnist().load(0, None).warnings
    zeroed = gzip.decompress((folder / f"{mnist.FILES[0]}.gz").read_bytes())[:-99] + bytes(99)
    (tmp_path / "data/MNIST/raw" / mnist.FILES[0]).write_bytes(zeroed)
    assert "train-images-idx3-ubyte in the data folder is not" in mnist.Mnist().load(0, None).warnings[0]


def test_femnist_is_the_same_from_parquet_and_from_leaf(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(60, 28, 28), dtype=np.uint8)
    writers = np.repeat([f"f{number}" for number in range(6)], 10)
    cells = []
    for image in images:
        Image.fromarray(image).save(png := io.BytesIO(), "png")
        cells.append({"bytes": png.getvalue(), "path": "x.png"})
    frame = pd.DataFrame({"image": cells, "writer_id": writers, "character": range(60)})
    frame.to_parquet(tmp_path / "f.parquet", row_group_size=16)
    for part, chosen in (("train", np.arange(60) % 10 > 0), ("test", np.arange(60) % 10 == 0)):
        own = {writer: np.flatnonzero(chosen & (writers == writer)) for writer in writers}
        by_user = {
            w: {"x": (images[at] / 255).reshape(-1, 784).tolist(), "y": at.tolist()} for w, at in own.items()
        }
        (tmp_path / part).mkdir()
        (tmp_path / part / "all.json").write_text(json.dumps({"user_data": by_user, "users": list(own)}))
    parquet, leaf = (femnist.Femnist(path).load(0, 3) for path in (tmp_path / "f.parquet", tmp_path))
    assert parquet.site_names == leaf.site_names != femnist.Femnist(tmp_path).load(1, 3).site_names
    for data in (parquet, leaf):
        assert np.array_equal(data.rows, images[data.targets]) and len(data) == 30
        assert np.array_equal(np.array(data.site_names)[data.sites], writers[data.targets])
        assert np.bincount(data.sites[data.test]).tolist() == [1, 1, 1]
    assert (leaf.fit_encoder(np.arange(3)).encode(np.full((1, 28, 28), 255)) == -1).all()
    with pytest.raises(SettingsError, match="at most clients=6"):
        femnist.Femnist(tmp_path).load(0, 7)


def assert_constants_fit(data):
    public = private_encoder(data, None, len(data)).encode(data.rows)  # With no way to ask for a release.
    np.testing.assert_allclose(public, data.fit_encoder(np.arange(len(data))).encode(data.rows), 0.05, 0.05)
    assert data.class_weights[1] == pytest.approx((data.targets == 0).sum() / data.targets.sum(), rel=0.02)


def test_the_embedded_data_sets_are_scikit_learns():
    frame, benign = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
    cancer = embedded.BreastCancer().load(0, None)
    pd.testing.assert_frame_equal(cancer.rows, frame, check_exact=True, check_column_type=False)
    np.testing.assert_array_equal(cancer.targets, 1 - benign)
    theirs, ours = datasets.load_digits(), embedded.Digits().load(0, None)
    np.testing.assert_array_equal(ours.rows, theirs.images)
    np.testing.assert_array_equal(ours.targets, theirs.target)


@pytest.mark.parametrize(
    ("source", "checksum"),
    [
        (embedded.BreastCancer(), "29c074996ddff9b019f44ae93a2b0b1b2b2aac3af7f11d43cd095047c2e08b19"),
        (embedded.Digits(), "617a5e886c05d766c8a60165672a8470f4828652b82ea585fcb85514b7804c2d"),
    ],
)
def test_an_embedded_data_set_has_its_released_checksum(source, checksum):
    assert source.load(0, None).checksum == checksum


def test_breast_cancers_constants_are_its_moments():
    assert_constants_fit(embedded.BreastCancer().load(0, None))


def test_the_real_ehms_file(real_data):
    data = ehms.Ehms().load(0, None)
    assert data.rows.shape == (16_318, 35) and data.file_sha256 == ehms.SHA256
    assert_constants_fit(data)
