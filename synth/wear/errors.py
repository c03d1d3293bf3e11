"""Errors of links that are within their specification: a damaged frame now and then, and FEC at steady work."""

import numpy as np

from fabricscope.model.topology import Floats
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.world import World

CODEWORD_BITS = 5440
BIT_ERROR_EXPONENTS = (-8, -5)  # before FEC, which copes with up to about 2e-4
MOST_EARLIER_ERRORS = 500


class Errors:
    def __init__(self, world: World) -> None:
        self._world, self._rng, wear, topology = world, world.rng("worn errors"), world.spec.wear, world.topology
        used = range(len(world.network.transfers) if wear.stray_errors else 0)
        self._stray = self._rng.permutation(np.flatnonzero(world.load(used)) ^ 1)[: wear.stray_errors]
        self._noisy = world.rng("worn optics").permutation(topology.n_ports)[: wear.steady_fec]
        self._codeword_share = CODEWORD_BITS * 10 ** self._rng.uniform(*BIT_ERROR_EXPONENTS, len(self._noisy))
        self._damaged = self._rng.integers(MOST_EARLIER_ERRORS, size=len(self._stray)).astype(np.float64)
        self._received, self._corrected = np.zeros(len(self._stray)), np.zeros(len(self._noisy))
        self._counted_ns = 0
        self.parts = [
            WornPart(kind, ports=(topology.port_name(port),))
            for kind, ports in (("stray_errors", self._stray), ("steady_fec", self._noisy))
            for port in ports
        ]

    def add_to(self, columns: dict[str, Floats]) -> None:
        """Brings its counts up to now, and adds them to the `ports` columns."""
        world, stray, noisy = self._world, self._stray, self._noisy
        span_ns, self._counted_ns = world.now_ns - self._counted_ns, world.now_ns
        # A port that received no frame damaged none.
        receiving, self._received = columns["rx_bytes"][stray] > self._received, columns["rx_bytes"][stray]
        self._damaged += self._rng.poisson(receiving * span_ns / world.spec.wear.stray_every)
        codewords = span_ns * world.hardware.rate[noisy] * 8 / CODEWORD_BITS * world.up[noisy]
        self._corrected += codewords * self._codeword_share * self._rng.lognormal(0, 0.1, len(noisy))
        columns["rx_errors"][stray] += self._damaged
        columns["fec_uncorrected"][stray] += self._damaged
        columns["fec_corrected"][noisy] += self._corrected
