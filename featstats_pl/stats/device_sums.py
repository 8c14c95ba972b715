"""The same sums for a whole batch of chunks, in a few operations on the features' device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from featstats_pl.frontends.transfers import downloaded, uploaded
from featstats_pl.stats.sums import FIRST_SAMPLED, LARGEST, SUBSAMPLE, FrameSums


@dataclass
class BatchSums:
    """On their way to the host: read them only once the device has got that far."""

    frames: list[int]
    sampled_ends: list[int]
    rows: torch.Tensor  # float64 [chunks, 5 D + 1]: first frame, sums from it, their squares, minimum, maximum, flat
    sampled: torch.Tensor  # [sampled frames, D]

    @classmethod
    def of(cls, values: torch.Tensor, lengths: list[int], subsampled: bool) -> "BatchSums":
        """`values` [sum of lengths, D] holds the chunks end to end, none of them empty. It waits for nothing."""
        counts = np.array(lengths)
        starts = counts.cumsum() - counts
        taken = (counts + (SUBSAMPLE - 1 - FIRST_SAMPLED)) // SUBSAMPLE * subsampled
        ends = taken.cumsum()
        places = np.repeat(starts + FIRST_SAMPLED - (ends - taken) * SUBSAMPLE, taken) + np.arange(ends[-1]) * SUBSAMPLE
        sizes, firsts, sampled = uploaded([counts, starts, places], values.device)

        def over_chunks(operation: str, of: torch.Tensor) -> torch.Tensor:
            return torch.segment_reduce(of, operation, lengths=sizes, unsafe=True)  # checking would wait for the device

        values = values if values.dtype == torch.float32 else values.double()
        # Measured from each chunk's first frame, so that a large offset costs no precision.
        origins = values.index_select(0, firsts).double()
        distances = values - origins.repeat_interleave(sizes, dim=0, output_size=len(values))
        flat = (values == values[:, :1]).all(dim=1, keepdim=True).double()
        sums = [over_chunks("sum", distances), over_chunks("sum", distances.square_())]
        rows = torch.cat(
            [origins, *sums, over_chunks("min", values), over_chunks("max", values), over_chunks("sum", flat)], 1
        )
        return cls(lengths, ends.tolist(), downloaded(rows), downloaded(values.index_select(0, sampled)))

    def chunks(self) -> Iterator[FrameSums]:
        table, sampled, frames = self.rows.numpy(), self.sampled.numpy(), np.array(self.frames)[:, None]
        origins, totals, squares, low, high = table[:, :-1].reshape(len(table), 5, -1).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            rows = np.stack([origins + totals / frames, abs(squares - totals * totals / frames), low, high], axis=1)
        finite = (abs(rows).max(axis=2) < (LARGEST, np.inf, LARGEST, LARGEST)).all(axis=1).tolist()
        parts = ([sampled[start:stop]] for start, stop in zip([0, *self.sampled_ends], self.sampled_ends, strict=False))
        return map(FrameSums, self.frames, rows, table[:, -1].astype(int).tolist(), parts, finite)
