"""Choose between two options for many variables at least cost: a minimum cut."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

OFF, ON = 0, 1
"""The two variables whose values are fixed."""
_LARGEST_CAPACITY = 2**30  # The solver counts in 32 bits.


class Cut:
    """Costs are a pair: bytes, and tie-breakers that only decide between equal numbers of bytes."""

    OFF, ON = OFF, ON

    def __init__(self) -> None:
        self._count = 2
        self._costs: list[tuple[int, int, int, int]] = []
        self._implications: list[tuple[int, int]] = []

    def variable(self) -> int:
        self._count += 1
        return self._count - 1

    def charge(
        self, state: int, variables: Collection[int], size: int, tie_breakers: int = 0
    ) -> None:
        """Pay once if any of the variables ends up in a state."""
        free = [variable for variable in variables if variable not in (OFF, ON)]
        if state in variables or not free:
            return
        witness = free[0] if len(free) == 1 else self.variable()
        if len(free) > 1:
            self._implications += [(v, witness) if state == ON else (witness, v) for v in free]
        self._costs.append(
            (witness, OFF, size, tie_breakers) if state == ON else (ON, witness, size, tie_breakers)
        )

    def solve(self) -> list[bool]:
        """Whether each variable is on. Of the cheapest answers, the one with the most on."""
        edges = [edge[:2] for edge in self._costs] + self._implications
        capacities = self._capacities()
        capacities += [sum(capacities) + 1] * len(self._implications)
        ends = np.array(edges, dtype=np.int32).reshape(-1, 2)
        network = csr_array(
            (np.array(capacities, dtype=np.int32), (ends[:, 0], ends[:, 1])), (self._count,) * 2
        )
        residual = (network - maximum_flow(network, ON, OFF).flow) > 0
        on = np.ones(self._count, dtype=bool)
        on[breadth_first_order(residual.T.tocsr(), OFF, return_predecessors=False)] = False
        return on.tolist()

    def _capacities(self) -> list[int]:
        """Exact while they fit; beyond that, rounded to a billionth of the total."""
        unit = math.gcd(*(size for _, _, size, _ in self._costs)) or 1
        total = sum(size for _, _, size, _ in self._costs) // unit
        all_tie_breakers = sum(tie_breakers for *_, tie_breakers in self._costs)
        room = _LARGEST_CAPACITY - all_tie_breakers - len(self._costs)
        scale = min(all_tie_breakers + 1, room / max(total, 1))
        return [
            math.ceil(size // unit * scale) + tie_breakers
            for _, _, size, tie_breakers in self._costs
        ]
