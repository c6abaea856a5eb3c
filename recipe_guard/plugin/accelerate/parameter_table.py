"""The parameters of an optimizer's group as rows of one table, so that one operation serves them all."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WIDTH = 128


class ParameterTable:
    """Each parameter takes whole rows, and zeros fill its last. Those of one shape are neighbours, in a stack."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = sorted(parameters, key=lambda parameter: tuple(parameter.shape))
        shapes, sizes = [each.shape for each in self.parameters], [each.numel() for each in self.parameters]
        starts = [index for index, shape in enumerate(shapes) if index == 0 or shape != shapes[index - 1]]
        self.stacks = [slice(*ends) for ends in zip(starts, [*starts[1:], len(shapes)], strict=True)]

        device, row_counts = parameters[0].device, torch.tensor([math.ceil(size / _WIDTH) for size in sizes])
        self._first_rows = [0, *row_counts.cumsum(0).tolist()]
        self._row_counts, self._row_owners = row_counts.to(device), torch.repeat_interleave(row_counts).to(device)
        self.sizes = torch.tensor(sizes, device=device)
        zeros = parameters[0].new_zeros(max(_WIDTH, *sizes))
        self._zeros = [zeros[:size] for size in sizes]
        self._fillers = [[zeros[: -size % _WIDTH]] if size % _WIDTH else [] for size in sizes]

    def zeros(self) -> Tensor:
        return self.parameters[0].new_zeros(self._first_rows[-1], _WIDTH)

    def values(self) -> Tensor:
        return self._joined(self.parameters)

    def gradients(self) -> Tensor:
        pairs = zip(self.parameters, self._zeros, strict=True)
        return self._joined([zeros if parameter.grad is None else parameter.grad for parameter, zeros in pairs])

    def stacked(self, table: Tensor, stack: slice) -> Tensor:
        """A view of a stack's part of the table, as (parameters, *their shape)."""
        count, first = stack.stop - stack.start, self.parameters[stack.start]
        rows = table[self._first_rows[stack.start] : self._first_rows[stack.stop]]
        return rows.view(count, -1)[:, : first.numel()].view(count, *first.shape)

    def sums(self, table: Tensor) -> Tensor:
        """One for each parameter."""
        return self._over_rows(table.sum(1))

    def sums_of_squares(self, table: Tensor) -> Tensor:
        return self._over_rows(torch.linalg.vector_norm(table, dim=1).square_())

    def for_rows(self, values: Tensor) -> Tensor:
        """From a value for each parameter to a column, with one for each row."""
        return values.index_select(0, self._row_owners).unsqueeze(1)

    def _over_rows(self, values: Tensor) -> Tensor:
        # `index_add` would add in no fixed order on CUDA, and the ranks' weights would part.
        return torch.segment_reduce(values, "sum", lengths=self._row_counts, unsafe=True)

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        pieces = [piece for tensor, filler in zip(tensors, self._fillers, strict=True) for piece in (tensor, *filler)]
        # With one piece and no other, the result would be a view of it.
        return torch._utils._flatten_dense_tensors([*pieces, self._zeros[0][:0]]).view(-1, _WIDTH)
