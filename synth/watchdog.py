"""The PFC watchdog: a switch queue that is held for a whole poll is emptied until the pauses stop."""

import numpy as np

from fabricscope.synth.engine import state
from fabricscope.synth.world import World


class Watchdog:
    def __init__(self, world: World) -> None:
        self._world, self._polled_ns = world, 0
        self._held = np.zeros(len(world.network.queues))
        world.after(world.spec.switch.watchdog_interval, self._poll)

    def _poll(self) -> None:
        world, queues = self._world, self._world.network.queues
        held = world.network.counters[:, state.HELD_NS].copy()
        share = (held - self._held) / (world.now_ns - self._polled_ns)
        self._held, self._polled_ns = held, world.now_ns
        guarded = ~queues["at_host"] & (queues["flow_control"] == state.PFC)
        tripped = guarded & (share > 0.999)
        if (tripped != world.tripped).any():
            world.storms += tripped & ~world.tripped
            world.tripped = tripped
            world.apply()
        world.after(world.spec.switch.watchdog_interval, self._poll)
