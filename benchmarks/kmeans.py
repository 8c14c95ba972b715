"""k-means of a million frames of 768 values into 500 clusters: python -m benchmarks.kmeans PEER FOLDER OUT.npy"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.corpus import made_once
from benchmarks.measure import Bench, header, row, seconds

CLUSTERS, WIDTH, FRAMES, SHARDS = 500, 768, 1_000_000, 10


def _write_frames(folder: Path) -> None:
    """A dump of 2,000 overlapping classes of unequal sizes, with a spectrum that falls off as an encoder's does."""
    generator = np.random.default_rng(0)
    scales = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    rotation = np.linalg.qr(generator.standard_normal((WIDTH, WIDTH)))[0].astype(np.float32)
    centres = generator.standard_normal((2000, WIDTH), np.float32)
    shares = 1 / np.arange(20, 2020)
    for shard in range(SHARDS):
        classes = generator.choice(len(centres), FRAMES // SHARDS, p=shares / shares.sum())
        frames = (centres[classes] + generator.standard_normal((len(classes), WIDTH), np.float32)) * scales
        np.save(folder / f"{shard}_{SHARDS}.npy", frames @ rotation)
        (folder / f"{shard}_{SHARDS}.len").write_text("625\n" * (len(classes) // 625))


def _fairseq(frames: np.ndarray) -> np.ndarray:
    from sklearn.cluster import MiniBatchKMeans

    settings = {"batch_size": 10000, "n_init": 20, "max_iter": 100, "tol": 0, "max_no_improvement": 100}
    model = MiniBatchKMeans(CLUSTERS, **settings, reassignment_ratio=0, compute_labels=False, random_state=0)
    return model.fit(frames).cluster_centers_


def _faiss(frames: np.ndarray) -> np.ndarray:
    import faiss

    model = faiss.Kmeans(WIDTH, CLUSTERS)
    model.train(frames)
    return model.centroids


PEERS = {"MiniBatchKMeans, as in fairseq": _fairseq, "faiss, with its defaults": _faiss}


def _error(folder: Path, centroids: np.ndarray) -> float:
    """The mean squared distance from a frame to its nearest centroid."""
    total = 0.0
    for frames in map(np.load, folder.glob("*.npy")):
        nearest = (np.square(centroids).sum(axis=1) - 2 * frames @ centroids.T).argmin(axis=1)
        total += np.square(frames - centroids[nearest]).sum(dtype=np.float64)
    return total / FRAMES


def kmeans(bench: Bench) -> None:
    """Each runs once, as a whole command."""
    folder = made_once(bench.data / "kmeans-frames", _write_frames)
    ours = ["kmeans", str(folder), "--output", str(bench.out), "--recompute", f"kmeans.clusters={CLUSTERS}"]
    header("Run", "Wall time, s", "Mean squared distance")
    taken = seconds([sys.executable, "-m", "featstats_pl", *ours, f"trainer.accelerator={bench.device}"])
    centroids = load_file(bench.out / "centroids.safetensors")["centroids"]
    row("featstats kmeans", f"{taken:.0f}", f"{_error(folder, centroids):.4f}")
    for name in PEERS:
        taken = seconds([sys.executable, "-m", "benchmarks.kmeans", name, str(folder), str(bench.data / "peer.npy")])
        row(name, f"{taken:.0f}", f"{_error(folder, np.load(bench.data / 'peer.npy')):.4f}")


PARTS = {"kmeans": kmeans}

if __name__ == "__main__":
    peer, given, out = sys.argv[1:]
    np.save(out, PEERS[peer](np.concatenate([np.load(path) for path in sorted(Path(given).glob("*.npy"))])))
