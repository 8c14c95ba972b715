"""What may follow the log-mel: cepstra, deltas and stacking. Each step declares the frames that it looks at."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.frontends.exact_module import ExactModule


class FrameSpan(NamedTuple):
    """Where utterances lie among frames that are laid end to end. All are int64 row numbers."""

    first: Tensor  # [frames], of the first frame of each frame's utterance
    last: Tensor  # [frames]
    wanted: Tensor  # [rows], the frames at which to give a result


class Step(ExactModule):
    """Maps each frame with its neighbours, [rows, before + 1 + after, D], to [rows, another D]."""

    offsets: Tensor

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.before, self.after = before, after
        self.offsets = torch.arange(-before, after + 1)


class Cepstra(Step):
    """The first values of the orthonormal DCT-II, with Kaldi's lifter."""

    basis: Tensor

    def __init__(self, bins: int, count: int, lifter: float) -> None:
        super().__init__(0, 0)
        order = np.arange(count)
        basis = np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, order)) * np.sqrt(np.where(order, 2, 1) / bins)
        if lifter:
            basis *= 1 + lifter / 2 * np.sin(np.pi * order / lifter)
        self.basis = torch.from_numpy(basis).float()

    def forward(self, around: Tensor) -> Tensor:
        return around[:, 0] @ self.basis.to(around.device)


class Deltas(Step):
    """Appends the slope over five frames of the last `width` values, so a second one appends deltas of deltas."""

    slope: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(2, 2)
        self.width = width
        self.slope = self.offsets[:, None].float() / 10

    def forward(self, around: Tensor) -> Tensor:
        slopes = (around[..., -self.width :] * self.slope.to(around.device)).sum(1)
        return torch.cat([around[:, self.before], slopes], 1)


class Stack(Step):
    """Joins neighbouring frames into one row."""

    def __init__(self, count: int) -> None:
        super().__init__((count - 1) // 2, count // 2)

    def forward(self, around: Tensor) -> Tensor:
        return around.flatten(1)


class Steps(nn.Module):
    """The steps that the options ask for. Together they look `before` and `after` each `stride`-th frame."""

    def __init__(self, options: LogMelOptions) -> None:
        super().__init__()
        steps: list[Step] = [Cepstra(options.n_mels, options.cepstra, options.lifter)] if options.cepstra else []
        steps += [Deltas(options.cepstra or options.n_mels) for _ in range(options.deltas)]
        if options.stack_frames > 1 or options.stack_stride > 1:
            steps.append(Stack(options.stack_frames))
        self.chain = nn.ModuleList(steps)
        self.before, self.after = sum(step.before for step in steps), sum(step.after for step in steps)
        self.stride = options.stack_stride

    def forward(self, values: Tensor, rows: FrameSpan) -> Tensor:
        """[frames, n_mels] to [rows, D]. Beyond an utterance's ends, its first and last frames repeat."""
        places, first, last = torch.arange(values.shape[0], device=values.device), rows.first, rows.last
        for number, step in enumerate(self.chain, 1):
            if number == len(self.chain):
                places, first, last = rows.wanted, first[rows.wanted], last[rows.wanted]
            assert isinstance(step, Step)
            near = (places[:, None] + step.offsets.to(values.device)).clamp(first[:, None], last[:, None])
            values = step(nn.functional.embedding(near, values))
        return values
