"""Turns each first pass into a few numbers a token, and checkpoints them."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from glitchprober.engine.detect.features import FeatureReader, first_step_logprobs
from glitchprober.engine.detect.pca import Pca
from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.probes.replies import FirstStep
from glitchprober.engine.runs.folder import Arrays, Run, chunk


class Screening:
    """A block's features are `ids`, `logprob`, and one projection for each view.

    Until the PCA is fitted, a block's raw features stand in for them, under "view/hook name".
    """

    def __init__(self, run: Run, reader: FeatureReader, device: torch.device) -> None:
        self._run, self._reader, self.device = run, reader, device
        self._batches: list[dict[str, Tensor]] = []
        stored = {view: run.read(f"pca-{view}") for view in reader.views}
        self.pcas = {view: Pca.from_arrays(a, device) for view, a in stored.items() if a}
        if len(self.pcas) < len(stored):
            self.pcas = {}
            self._discard_projections()

    def has(self, block: int) -> bool:
        if self.pcas:
            return self._run.read(chunk("features", block)) is not None
        # The last block before the fit has no raw checkpoint, so it is always read again.
        return self._run.read(chunk("raw", block)) is not None

    def begin(self) -> None:
        self._batches = []

    def take(self, ids: list[int], first_pass: Callable[[], FirstStep]) -> dict[str, Tensor]:
        """Makes a batch's first pass, and keeps its features until `save`."""
        batch = {"ids": torch.tensor(ids, device=self.device)}

        def sink(view: str, name: str, values: Tensor) -> None:
            values = values.to(self.device)
            if self.pcas:
                batch[view] = self.pcas[view].add(batch.get(view), name, values)
            else:
                batch[f"{view}/{name}"] = values.to(torch.float32, copy=True)

        step = self._reader.read(first_pass, sink)
        batch["logprob"] = first_step_logprobs(ids, step, self._run.vocabulary.texts)
        require_finite(torch.stack([values.sum() for values in batch.values()]))
        self._batches.append(batch)
        return batch

    def save(self, block: int) -> None:
        features = _join(self._batches)
        self._batches = []
        fitting = [i for i, planned in enumerate(self._run.manifest.blocks) if planned.fits_pca]
        if self.pcas or block != fitting[-1]:
            self._write("features" if self.pcas else "raw", block, features)
        else:
            self._fit(fitting, features)

    def _fit(self, blocks: list[int], last: dict[str, Tensor]) -> None:
        """`last` holds the last block's raw features. The others' are on disk."""
        manifest, pcas = self._run.manifest, {}

        def sample(key: str) -> Tensor:
            stored = (self._run.require(chunk("raw", block), key) for block in blocks[:-1])
            return torch.cat([*(as_tensors(part, self.device)[key] for part in stored), last[key]])

        reduced = {"ids": sample("ids"), "logprob": sample("logprob")}
        for view in self._reader.views:
            columns = _Columns(f"{view}/", list(last), sample)
            pcas[view] = Pca.fit(
                columns, manifest.settings.components, manifest.dtype == "bfloat16"
            )
            reduced[view] = pcas[view].project(columns)
        start = 0
        for block in blocks:
            end = start + len(manifest.blocks[block].ids)
            self._write("features", block, {k: values[start:end] for k, values in reduced.items()})
            start = end
        for view, pca in pcas.items():
            self._run.write(f"pca-{view}", **pca.arrays())
        self.pcas = pcas
        for block in blocks:
            self._run.remove(chunk("raw", block))

    def _discard_projections(self) -> None:
        """Whatever rests on a PCA that is gone would not fit the next one."""
        self._run.remove("classifier")
        for block in range(len(self._run.manifest.blocks)):
            self._run.remove(chunk("features", block))
            self._run.remove(chunk("scores", block))

    def _write(self, kind: str, block: int, features: dict[str, Tensor]) -> None:
        self._run.write(chunk(kind, block), **{k: v.cpu().numpy() for k, v in features.items()})


class _Columns(Mapping[str, Tensor]):
    """A view's raw features, by hook name. Each is read when it is needed, and not kept."""

    def __init__(self, prefix: str, keys: list[str], read: Callable[[str], Tensor]) -> None:
        self._prefix, self._read = prefix, read
        self._names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def __getitem__(self, name: str) -> Tensor:
        return self._read(self._prefix + name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def as_tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def _join(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Uses the parts up, so that raw features are never in memory twice."""
    return {key: torch.cat([part.pop(key) for part in parts]) for key in list(parts[0])}
