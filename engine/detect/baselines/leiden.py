"""Leiden clustering, in a process of its own: igraph holds the GIL, which would freeze the app."""

import random
import subprocess
import sys

import numpy as np

from glitchprober.engine.errors import JobError
from glitchprober.engine.records.vocabulary import Ids


def communities(count: int, edges: Ids, resolution: float, seed: int) -> Ids:
    """A label for each of `count` points, given `edges` [edges, 2]."""
    child = subprocess.run(
        # -P keeps the current folder off the path: its files must not replace a library.
        [sys.executable, "-P", "-m", __name__, str(count), str(resolution), str(seed)],
        input=edges.tobytes(),
        capture_output=True,
        start_new_session=True,  # out of reach of the terminal's Ctrl+C and hang-up
    )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise JobError(f"Clustering ended with code {child.returncode}. {cause}")
    return np.frombuffer(child.stdout, np.int64)


def _serve(count: str, resolution: str, seed: str) -> None:
    import igraph

    igraph.set_random_number_generator(random.Random(int(seed)))
    edges = np.frombuffer(sys.stdin.buffer.read(), np.int64).reshape(-1, 2)
    graph = igraph.Graph(int(count), edges)
    clusters = graph.community_leiden("modularity", resolution=float(resolution))
    sys.stdout.buffer.write(np.array(clusters.membership, np.int64).tobytes())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
