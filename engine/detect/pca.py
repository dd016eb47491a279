"""PCA on the device, for features that are far wider than the rows they are fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from glitchprober.engine.model.kernels.onednn import linear
from glitchprober.engine.runs.folder import Arrays


@dataclass(frozen=True)
class Pca:
    """Kept in one piece for each hook point, so that features are never joined into one matrix."""

    axes: dict[str, Tensor]  # each [components, width]
    offset: Tensor  # [components]: where the mean lands
    explained: Tensor  # [components]: shares of the variance

    @classmethod
    def fit(cls, raw: Mapping[str, Tensor], components: int, for_bfloat16: bool = False) -> Self:
        """`raw` gives [rows, width] for each hook point. Axes beyond its rank are zero.
        For features in bfloat16 they are rounded to that, which a GPU multiplies far faster."""
        means, first = {}, next(iter(raw.values()))
        gram = first.new_zeros(len(first), len(first))
        for name, values in raw.items():
            means[name] = values.mean(0)
            centred = values - means[name]
            gram.addmm_(centred, centred.T)
        spectrum, vectors = torch.linalg.eigh(gram.cpu().double())
        spectrum, vectors = spectrum.flip(0).clamp(min=0), vectors.flip(1)
        rank = min(components, int((spectrum > 1e-7 * spectrum[0]).sum()))

        weights, explained = torch.zeros(len(first), components), torch.zeros(components)
        weights[:, :rank] = vectors[:, :rank] / spectrum[:rank].sqrt()
        explained[:rank] = spectrum[:rank] / spectrum.sum()
        weights = weights.to(first.device)
        dtype = torch.bfloat16 if for_bfloat16 else torch.float32
        axes = {name: (weights.T @ (raw[name] - means[name])).to(dtype) for name in raw}
        return cls(axes, torch.stack([axes[n].float() @ means[n] for n in raw]).sum(0), explained)

    def add(self, total: Tensor | None, name: str, values: Tensor) -> Tensor:
        """Adds one hook point's share to a projection [rows, components], or begins one."""
        total, axes = -self.offset if total is None else total, self.axes[name]
        if values.is_cuda and values.dtype == axes.dtype == torch.bfloat16:
            # Transposed, since rows of 75 numbers would be misaligned for the fast kernels.
            return total + torch.mm(axes, values.T, out_dtype=torch.float32).T
        return total + linear(values.float(), axes.float())

    def project(self, raw: Mapping[str, Tensor]) -> Tensor:
        total = None
        for name in self.axes:
            total = self.add(total, name, raw[name])
        assert total is not None
        return total

    def arrays(self) -> Arrays:
        """numpy has no bfloat16, so its bits are stored as int16."""
        tensors = self.axes | {"offset": self.offset, "explained": self.explained}
        return {
            n: _viewed(t, torch.bfloat16, torch.int16).cpu().numpy() for n, t in tensors.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, device: torch.device) -> Self:
        tensors = {
            name: _viewed(torch.tensor(array, device=device), torch.int16, torch.bfloat16)
            for name, array in arrays.items()
        }
        offset, explained = tensors.pop("offset"), tensors.pop("explained")
        return cls(tensors, offset, explained)


def _viewed(tensor: Tensor, old: torch.dtype, new: torch.dtype) -> Tensor:
    return tensor.view(new) if tensor.dtype == old else tensor
