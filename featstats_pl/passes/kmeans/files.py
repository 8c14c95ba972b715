"""The files of k-means, and what must hold before it reads anything."""

import io
import warnings

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import optional
from featstats_pl.data.centroid_file import CENTROIDS_FILE, Origin, centroid_file
from featstats_pl.data.prepared import PreparedData
from featstats_pl.output.folder.owned_file import CENTROIDS
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.folder.publish import add_files
from featstats_pl.output.formats.writers import Files
from featstats_pl.passes.job import Job

_SKLEARN_FILE = "kmeans.bin"


def _sklearn_model(centroids: Float32) -> bytes:
    cluster = optional("sklearn.cluster", "The sklearn format", "scikit-learn")
    model = cluster.MiniBatchKMeans(len(centroids), init=centroids, n_init=1, max_iter=1, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(centroids)  # `predict` needs what fitting leaves in the model
    model.cluster_centers_ = centroids
    model.init = "k-means++"  # or the file would hold them twice
    model._n_threads = 1  # or its bytes would depend on this rank's share of the cores
    optional("joblib", "The sklearn format").dump(model, file := io.BytesIO())
    return file.getvalue()


def _wants_sklearn(job: Job) -> bool:
    """An earlier run's model would contradict the new centroids, so it is written again."""
    return "sklearn" in (job.config.output.formats or ()) or _SKLEARN_FILE in Ownership(job.folder).present(CENTROIDS)


def _origin(prepared: PreparedData) -> Origin | None:
    origins = list(prepared.origins("kmeans").items())
    for name, other in origins[1:]:
        if changes := origins[0][1].differences(other, (origins[0][0], name)):
            raise ConfigError(f"These dumps are of different front ends, so they share no clusters: {changes[0]}.")
    return origins[0][1] if origins else None


def check_clustering(job: Job, prepared: PreparedData) -> None:
    _origin(prepared)
    Ownership(job.folder).refuse_clashes([CENTROIDS_FILE, *[_SKLEARN_FILE] * _wants_sklearn(job)])
    if _wants_sklearn(job):
        optional("sklearn.cluster", "The sklearn format", "scikit-learn")


def write_centroids(centroids: Float32, job: Job, prepared: PreparedData) -> list[str]:
    """Into the job's folder, which this rank has claimed. Returns the files' names."""
    files: Files = {CENTROIDS_FILE: centroid_file(centroids, _origin(prepared))}
    if _wants_sklearn(job):
        files[_SKLEARN_FILE] = _sklearn_model(centroids)
    add_files(Ownership(job.folder), files, CENTROIDS)
    return list(files)
