"""Loading and preparing data. Downloads come from a server that the tests start."""

import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import pooch
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from nnkernels.data.sources import Source

CONTENTS = b"pixels"


def md5(contents):
    return f"md5:{hashlib.md5(contents).hexdigest()}"


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Serves tmp_path. The cache and NNKERNELS_DATA are empty folders inside it."""
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("NNKERNELS_DATA", str(tmp_path / "mine"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_download_is_cached_however_it_was_compressed(url, tmp_path):
    source = Source("set", url, {"a.gz": md5(CONTENTS)})
    (tmp_path / "a.gz").write_bytes(gzip.compress(CONTENTS, 1))
    assert source.read(["a.gz"]) == [CONTENTS]
    (tmp_path / "a.gz").unlink()
    assert source.read(["a.gz"]) == [CONTENTS]
    assert not (tmp_path / "mine").exists()


def test_files_come_out_of_an_archive(url, tmp_path):
    (tmp_path / "a.bin").write_bytes(CONTENTS)
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "a.bin", "set/a.bin")
    checksum = md5((tmp_path / "all.tar.gz").read_bytes())
    source = Source("set", url + "all.tar.gz", {"a.bin": md5(CONTENTS)}, checksum)
    assert source.read(["a.bin"]) == [CONTENTS]


def test_a_wrong_download_is_not_kept(url, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"<html>Sign in</html>")
    with pytest.raises(nk.data.DataUnavailable, match="wrong checksum"):
        Source("set", url, {"a.gz": md5(CONTENTS)}).read(["a.gz"])
    assert not list((tmp_path / "cache" / "set").iterdir())


def test_a_failed_download_says_what_to_put_where(url):
    with pytest.raises(nk.data.DataUnavailable, match=r"Get a.gz, b.gz from .* put them in .*mine"):
        Source("set", url, {}).read(["a.gz", "b.gz"])


def test_a_users_damaged_file_is_named_and_left_alone(url, tmp_path):
    path = tmp_path / "mine" / "set" / "a.gz"
    path.parent.mkdir(parents=True)
    path.write_bytes(gzip.compress(CONTENTS)[:-5])
    with pytest.raises(ValueError, match=r"a\.gz is damaged"):
        Source("set", url, {"a.gz": md5(CONTENTS)}).read(["a.gz"])
    assert path.exists()


@pytest.mark.usefixtures("real_data")
def test_mnist_and_cifar10_have_their_known_labels_and_means():
    mnist, cifar = nk.data.mnist(), nk.data.cifar10(10_000)
    assert mnist.x_train.shape == (60_000, 28, 28, 1)
    assert_array_equal([mnist.y_train[:5], mnist.y_test[:5]], [[5, 0, 4, 1, 9], [7, 2, 1, 0, 4]])
    assert_allclose(mnist.x_train.mean(), 0.1307, atol=1e-4)
    assert_array_equal([cifar.y_train[:5], cifar.y_test[:5]], [[6, 9, 9, 4, 1], [3, 8, 8, 0, 6]])
    assert_allclose(cifar.x_train.mean((0, 1, 2), float), [0.491, 0.482, 0.447], atol=3e-3)


def test_preparation():
    assert_array_equal(nk.data.balanced([0, 0, 0, 1, 0, 1, 1], 4), [0, 1, 3, 5])
    assert_allclose(nk.data.standardise_images([[1, 3], [5, 5]]), [[-1, 1], [0, 0]])
    assert_allclose(nk.data.one_hot([1], 2), [[-0.5, 0.5]])
    assert nk.data.accuracy([[0, 1], [0, 1]], [1, 0]) == 0.5
    with pytest.raises(ValueError, match="row 1 holds -1"):
        nk.data.one_hot([1, -1])
