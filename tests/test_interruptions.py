"""Real processes that are killed, run out of disk or race end in an undisturbed run's matrix."""

import os
import signal
import subprocess
import sys
import time

import distributed
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from benchmarks.scale import local_cluster
from nnkernels.scale import computed
from tests.architectures import normal

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787")
X, KERNEL = normal(0, 96, 3), nk.RBF()
WRITER = """
import os, resource, signal, sys, time
import jax, numpy as np, nnkernels as nk
from nnkernels.scale import computed

compute, done = computed._on_tile, []

def on_tile(*arguments):
    done.append(jax.default_device.value)
    {before_each_tile}
    return compute(*arguments)

computed._on_tile = on_tile
nk.gram(nk.RBF(), np.load("x.npy"), out="K", tile=16)
print(len(done), len(set(done)))
"""
# The system then lets a write get only as far as the middle of a tile's file.
NO_MORE_ROOM = "len(done) == 5 and resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"


@pytest.fixture
def undisturbed(in_empty_folder):
    np.save("x.npy", X)
    return nk.gram(KERNEL, X, out="undisturbed", tile=16)[:]


def writer(before_each_tile, under=(), **environment):
    return subprocess.Popen(
        [*under, sys.executable, "-B", "-c", WRITER.format(before_each_tile=before_each_tile)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )


def assert_resumes(undisturbed):
    with pytest.raises(nk.IncompleteMatrix, match="lacks 17 of its 21"):
        nk.StoredMatrix("K")
    assert_array_equal(nk.gram(KERNEL, X, out="K"), undisturbed)


def test_killed_in_the_middle_of_a_write(undisturbed, tmp_path):
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    process = writer(f"{no_core}; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {NO_MORE_ROOM}")
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in tmp_path.rglob("*.partial")] == [1000]
    assert_resumes(undisturbed)


def test_a_full_disk(undisturbed):
    """A real file system of 1 MB, which another program fills while the tiles are written."""
    disk = "mkdir -p disk && mount -t tmpfs -o size=1m none disk"
    if subprocess.run(f"unshare -rm sh -c '{disk}'", shell=True, check=False).returncode:
        pytest.skip("Mounting a file system needs Linux's user namespaces.")
    script = f'{disk} && cp x.npy disk && cd disk && "$@"; cp -r K ..'
    fill = "len(done) == 5 and os.system('cat /dev/zero > filler 2> /dev/null')"
    _, errors = writer(fill, under=("unshare", "-rm", "sh", "-c", script, "sh")).communicate()
    assert "No space left on device. Finished tiles are kept" in errors
    assert_resumes(undisturbed)


def test_a_damaged_tile(undisturbed, tmp_path):
    nk.gram(KERNEL, X, out="K", tile=16)
    contents = bytearray((file := tmp_path / "K/c/1/2").read_bytes())
    contents[100] ^= 1
    file.write_bytes(contents)
    assert writer("pass").communicate()[0].split()[0] == "1"
    assert_array_equal(nk.StoredMatrix("K"), undisturbed)


def test_two_writers_at_once(undisturbed):
    def meeting(own, other):
        wait = f"while not os.path.exists({other!r}): time.sleep(0.01)"
        return f"open({own!r}, 'w').close(); time.sleep(0.05)\n    {wait}"

    both = [writer(meeting("a", "b")), writer(meeting("b", "a"))]
    outputs = [process.communicate(timeout=200) for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    counts = [int(printed.split()[0]) for printed, _ in outputs]
    assert max(counts) < 21 <= sum(counts)
    assert_array_equal(nk.StoredMatrix("K"), undisturbed)


def test_several_devices(undisturbed):
    process = writer("pass", JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert process.communicate()[0].split() == ["21", "2"]
    assert_allclose(nk.StoredMatrix("K"), undisturbed, rtol=1e-12)


def test_a_cluster_that_loses_a_worker(undisturbed, tmp_path, monkeypatch):
    with local_cluster(2) as cluster, distributed.Client(cluster) as client:
        before, compute = client.run(os.getpid), computed._on_tile
        for process in (psutil.Process(), *map(psutil.Process, before.values())):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        def dying_once(*arguments):
            if len([*tmp_path.glob("K/c/*/*")]) > 3 and os.getpid() == min(before.values()):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
            from nnkernels.scale.computed import _on_tile

            return _on_tile(*arguments)

        client.run(lambda: nk.RBF()(X[:16], X[:16]).shape)  # so that both are ready for tiles
        monkeypatch.setattr(computed, "_on_tile", dying_once)
        stored = nk.gram(KERNEL, X, out="K", tile=16, client=cluster.scheduler_address)
        assert_array_equal(stored, undisturbed)
        assert min(before.values()) not in client.run(os.getpid).values()

        monkeypatch.setattr(computed, "_on_tile", compute)
        monkeypatch.setattr(computed, "SHORTEST_SIDE", 32)
        gp = nk.GP(KERNEL, 0.1, solver=nk.Exact(client=client, memory=1000))
        mean = undisturbed @ np.linalg.solve(undisturbed + 0.1 * np.eye(len(X)), X[:, 0])
        assert_allclose(gp.condition(X, X[:, 0]).mean(X), mean, atol=1e-6)
