"""One tick of the fluid model: senders post, queues fill, ports serve, bytes move a hop, senders react.

Everything compiled stays in this one file, because Numba's cache does not notice edits to callees elsewhere.
"""

from typing import Any

import numpy as np

from fabricscope.model.jit import compiled
from fabricscope.model.topology import Floats, Ints
from fabricscope.synth.engine.state import (
    CNP_HANDLED,
    CNP_SENT,
    CORRUPTED,
    CREDITS,
    DCQCN,
    DELIVERED,
    DROPPED,
    EXPIRED,
    HELD_NS,
    LOSSY,
    MARKED,
    NO_ROUTE,
    PAUSE_FRAMES,
    PFC,
    QUEUE_DEPTH,
    REFUSED,
    RESENT,
    SENT,
    Records,
)

CRUMB = 1e-6  # bytes that are rounding error


@compiled
def run_ticks(
    ticks: int,
    models: Records,
    active: Ints,
    live: Ints,
    express: Ints,
    busy: Ints,
    transfers: Records,
    flows: Records,
    nodes: Records,
    cells: Records,
    ports: Records,
    queues: Records,
    pools: Records,
    counters: Floats,
) -> int:
    """Runs the `active` transfers until one is done. `live` flows cross `busy` ports; `express` ones meet no queue."""
    model = models[0]
    for tick in range(ticks):
        _hand_over(model, express, transfers, flows)
        _post(model, live, transfers, flows, nodes, cells, ports)
        _enqueue(model, live, flows, nodes, cells, queues)
        _serve(model, busy, ports, queues, pools, counters)
        _forward(live, flows, nodes, cells, ports, queues, counters)
        _react(model, live, flows, counters)
        model.ticks += 1
        if _progress(active, transfers, flows):
            return tick + 1
    return ticks


@compiled
def _offer(model: Any, flow: Any, transfer: Any) -> float:
    if flow.entry == NO_ROUTE:
        return 0.0
    allowed = min(flow.size, transfer.progress * flow.size + transfer.window) - flow.sent
    return max(0.0, min(min(flow.rate, flow.limit) * model.tick, allowed))


@compiled
def _hand_over(model: Any, express: Ints, transfers: Records, flows: Records) -> None:
    for number in express:
        flow = flows[number]
        amount = _offer(model, flow, transfers[flow.transfer])
        flow.sent += amount
        flow.posted += amount
        flow.delivered += amount


@compiled
def _post(
    model: Any,
    live: Ints,
    transfers: Records,
    flows: Records,
    nodes: Records,
    cells: Records,
    ports: Records,
) -> None:
    """A NIC stages at most a tick of each flow on each port, which shares the port as round robin does."""
    for number in live:
        flow = flows[number]
        amount = _offer(model, flow, transfers[flow.transfer])
        if amount <= CRUMB:
            continue
        node = nodes[flow.entry]
        for index in range(node.first, node.last):
            cell = cells[index]
            if cell.split > 0:
                room = ports[cell.port].rate * model.tick - cell.backlog
                amount = min(amount, room / cell.split)
        if amount > CRUMB:
            node.incoming = amount
            flow.sent += amount
            flow.posted += amount


@compiled
def _enqueue(model: Any, live: Ints, flows: Records, nodes: Records, cells: Records, queues: Records) -> None:
    for number in live:
        for place in range(flows[number].first, flows[number].last):
            node = nodes[place]
            for index in range(node.first, node.last):
                cell = cells[index]
                queue = queues[cell.queue]
                if node.incoming > 0:
                    cell.backlog += node.incoming * cell.split
                    cell.total_in += node.incoming * cell.split
                    cell.marked += node.incoming_marked * cell.split
                    # Once arrivals stop the claim stands, so the rest leaves in one queueing delay, as from a FIFO.
                    cell.claim = cell.backlog
                if cell.backlog > 0:
                    queue.offered += cell.backlog
                    queue.claims += cell.claim
                if cell.to >= 0:
                    cell.charged = cell.charged * nodes[cell.to].kept + cell.passed
                    queue.ingress += cell.charged
            node.incoming = node.incoming_marked = 0.0
            if node.adaptive:
                total = 0.0
                for index in range(node.first, node.last):
                    cell = cells[index]
                    cell.split = cell.weight / (1 + queues[cell.queue].depth / model.depth_scale) ** 4
                    total += cell.split
                for index in range(node.first, node.last):
                    cells[index].split /= total


@compiled
def _serve(model: Any, busy: Ints, ports: Records, queues: Records, pools: Records, counters: Floats) -> None:
    """Shares each port among the classes that may send, by weight."""
    for number in busy:
        port, first = ports[number], number * model.classes
        capacity = max(0.0, port.rate * model.tick - ports[number ^ 1].sent * model.ack_share)
        wanted = 0.0
        for index in range(first, first + model.classes):
            queue = queues[index]
            queue.service = queue.offered
            if queue.flow_control == PFC:
                pool = pools[queue.ingress_pool]
                counters[index, PAUSE_FRAMES] += _pause(model, queue, pool.size - pool.used)
                if queue.held:
                    counters[index, HELD_NS] += model.tick
                    queue.service = 0.0
            elif queue.flow_control == CREDITS:
                room = queue.nic_buffer - queue.nic_level if queue.to_host else queue.credit - queue.ingress
                queue.service = 0.0 if queue.storming else max(0.0, min(queue.offered, room))
                if queue.service < min(queue.offered, capacity):
                    counters[index, HELD_NS] += model.tick * (1 - queue.service / min(queue.offered, capacity))
            if queue.discarding:
                queue.service = 0.0
            wanted += queue.service
        if wanted > capacity:
            level = _fair_level(queues, first, first + model.classes, capacity)
            for index in range(first, first + model.classes):
                queues[index].service = min(queues[index].service, level * queues[index].weight)
        port.sent = min(wanted, capacity)
        for index in range(first, first + model.classes):
            _settle(model, queues[index], pools[queues[index].pool])


@compiled
def _fair_level(queues: Records, first: int, last: int, capacity: float) -> float:
    """The service for each unit of weight that just fills the port."""
    level = 0.0
    for _ in range(first, last):
        left, weights = capacity, 0.0
        for index in range(first, last):
            if queues[index].service <= level * queues[index].weight:
                left -= queues[index].service
            else:
                weights += queues[index].weight
        if weights > 0:
            level = left / weights
    return level


@compiled
def _pause(model: Any, queue: Any, free: float) -> float:
    """The far end pauses on what this link has put into its buffer. Returns the pause frames that arrive."""
    level = queue.nic_level if queue.to_host else queue.ingress
    threshold = queue.nic_buffer if queue.to_host else queue.alpha * max(0.0, free)
    if not queue.pausing:
        if queue.storming or level > max(threshold, model.packet):
            queue.pausing, queue.level_at_pause = True, level
    elif not queue.storming and level <= max(CRUMB, min(threshold - model.resume, queue.level_at_pause)):
        queue.pausing = False
    was_held = queue.held
    if queue.signal_every == 1 or model.ticks % queue.signal_every == 0:
        queue.signal = ((queue.signal << 1) | queue.pausing) & ((2 << queue.signal_slots) - 1)
        queue.held = queue.signal >> queue.signal_slots != 0
    if not queue.held:
        return 0.0
    return queue.refresh * model.tick if was_held else 1.0


@compiled
def _settle(model: Any, queue: Any, pool: Any) -> None:
    """What follows from a queue's service: its depth, marks and drops."""
    depth = queue.offered - queue.service
    queue.shed = queue.refused = queue.marking = 0.0
    if queue.discarding:
        queue.shed = 1.0
    elif queue.flow_control == LOSSY and not queue.at_host and depth > 0:
        room = queue.alpha * max(0.0, pool.size - pool.used + queue.depth) / (1 + queue.alpha)
        queue.shed = max(0.0, 1 - room / depth)
    if queue.pausing and queue.service > 0 and not queue.to_host:
        beyond = queue.ingress + queue.service - queue.level_at_pause - queue.headroom
        queue.refused = min(1.0, max(0.0, beyond / queue.service))
    # A negative value says that the whole backlog leaves.
    queue.per_claim = -1.0 if depth <= CRUMB else queue.service / queue.claims
    depth *= 1 - queue.shed
    if not queue.at_host:
        pool.used += depth - queue.depth
        if depth > queue.kmin:
            queue.marking = (
                1.0 if depth >= queue.kmax else queue.pmax * (depth - queue.kmin) / (queue.kmax - queue.kmin)
            )
    if queue.to_host:
        queue.nic_level = max(0.0, queue.nic_level + queue.service - queue.nic_drain * model.tick)
    queue.depth, queue.peak = depth, max(queue.peak, depth)
    queue.offered = queue.claims = queue.ingress = 0.0


@compiled
def _forward(
    live: Ints,
    flows: Records,
    nodes: Records,
    cells: Records,
    ports: Records,
    queues: Records,
    counters: Floats,
) -> None:
    for number in live:
        flow = flows[number]
        for place in range(flow.first, flow.last):
            node = nodes[place]
            before = after = 0.0
            for index in range(node.first, node.last):
                cell = cells[index]
                cell.passed = 0.0
                if cell.backlog <= 0:
                    continue
                queue = queues[cell.queue]
                out = cell.backlog if queue.per_claim < 0 else min(cell.backlog, queue.per_claim * cell.claim)
                marked = cell.marked / cell.backlog if cell.marked > 0 else 0.0
                dropped = (cell.backlog - out) * queue.shed
                before += cell.backlog
                cell.backlog -= out + dropped
                if cell.backlog < CRUMB:
                    cell.backlog = 0.0
                after += cell.backlog
                cell.marked = marked * cell.backlog
                cell.total_out += out
                counters[cell.queue, SENT] += out
                counters[cell.queue, MARKED] += out * queue.marking
                corrupted = out * ports[cell.port].corruption
                refused = (out - corrupted) * (1.0 if cell.to == EXPIRED else queue.refused)
                if dropped + corrupted + refused > 0:
                    counters[cell.queue, DROPPED] += dropped
                    counters[cell.queue, CORRUPTED] += corrupted
                    counters[cell.queue, REFUSED] += refused
                    cell.total_dropped += dropped
                    cell.total_spoiled += corrupted + refused
                    flow.lost += dropped + corrupted + refused
                cell.passed = out - corrupted - refused
                marked = cell.passed * (marked + (1 - marked) * queue.marking)
                if cell.to == DELIVERED:
                    flow.arrived += cell.passed
                    flow.arrived_marked += marked
                elif cell.to >= 0:
                    nodes[cell.to].incoming += cell.passed
                    nodes[cell.to].incoming_marked += marked
            node.kept = after / before if after > 0 else 0.0


@compiled
def _react(model: Any, live: Ints, flows: Records, counters: Floats) -> None:
    """Receivers acknowledge and notify; senders resend and change their rates."""
    for number in live:
        flow = flows[number]
        flow.delivered += flow.arrived
        flow.uncut_for += model.tick
        if flow.lost > 0:
            flow.resend_in += model.tick
            if flow.resend_in >= model.retransmit_after:
                counters[flow.src_queue, RESENT] += flow.lost
                flow.sent -= flow.lost
                flow.lost = flow.resend_in = 0.0
        notices = 0
        if model.control == DCQCN:
            notices = _dcqcn(model, flow)
        elif model.control == QUEUE_DEPTH:
            notices = _throttle(model, flow)
        if notices:
            flow.uncut_for = 0.0
            counters[flow.dst_queue, CNP_SENT] += notices
            counters[flow.src_queue, CNP_HANDLED] += notices
        flow.arrived = flow.arrived_marked = 0.0


@compiled
def _notified(model: Any, flow: Any) -> bool:
    """Draws whether a marked packet arrived in this tick, and tells the sender one return trip later."""
    if flow.arrived_marked > CRUMB:
        packets, share = flow.arrived / model.packet, min(1.0, flow.arrived_marked / flow.arrived)
        chance = packets * share if packets < 1 else 1 - (1 - share) ** packets
        model.random = model.random * 6364136223846793005 + 1442695040888963407
        if ((model.random >> 24) & 0xFFFFFFFFFF) < chance * 2.0**40:
            flow.feedback |= 1
    if flow.feedback == 0 or model.ticks % flow.feedback_every:
        return False
    due = flow.feedback >> flow.feedback_slots
    flow.feedback = (flow.feedback - (due << flow.feedback_slots)) << 1
    return due != 0


@compiled
def _dcqcn(model: Any, flow: Any) -> int:
    """As NICs run it: rates rise by timer, and cuts that follow each other leave the target rate alone."""
    if _notified(model, flow):
        flow.alpha_due, flow.cut_due = flow.notified, True
        if not flow.notified:
            flow.notified, flow.alpha = True, 1.0
            flow.alpha_in, flow.cut_in, flow.raise_in = model.alpha_every, model.cut_every, np.inf
    if not flow.notified:
        return 0
    flow.alpha_in -= model.tick
    if flow.alpha_in <= 0:
        while flow.alpha_in <= 0:
            flow.alpha += model.gain * (flow.alpha_due - flow.alpha)
            flow.alpha_in += model.alpha_every
        flow.alpha, flow.alpha_due = max(flow.alpha, 1e-9), False
    flow.raise_in -= model.tick
    if flow.raise_in <= 0:
        flow.raise_in += model.raise_every
        if flow.stage >= model.fast_steps:
            step = model.additive if flow.stage == model.fast_steps else model.hyper
            flow.target = min(flow.line, flow.target + step)
        flow.rate = (flow.rate + flow.target) / 2
        flow.stage += 1
    flow.cut_in -= model.tick
    if flow.cut_in > 0:
        return 0
    flow.cut_in = max(0.0, flow.cut_in + model.cut_every)
    if not flow.cut_due:
        return 0
    if flow.stage > 0:
        flow.target = flow.rate
    flow.rate = max(min(model.min_rate, flow.line), flow.rate * (1 - flow.alpha / 2))
    flow.stage, flow.cut_due, flow.raise_in = 0, False, model.raise_every
    return 1


@compiled
def _throttle(model: Any, flow: Any) -> int:
    """Once a round trip, slows by how far the path's queues stand between kmin and kmax, and probes for more."""
    flow.seen += flow.arrived
    flow.seen_marked += flow.arrived_marked
    flow.cut_in -= model.tick
    if flow.cut_in > 0 or flow.seen < model.packet:
        return 0
    depth = flow.seen_marked / flow.seen
    flow.cut_in = max(2.0 * flow.feedback_slots * flow.feedback_every * model.tick, 4 * model.cut_every)
    flow.seen = flow.seen_marked = 0.0
    flow.rate = min(flow.limit, flow.rate * (1 - depth / 2) + 0.005 * flow.limit)
    return 1 if depth > 0 else 0


@compiled
def _progress(active: Ints, transfers: Records, flows: Records) -> bool:
    any_done = False
    for number in active:
        transfer = transfers[number]
        progress, left = 1.0, 0.0
        for index in range(transfer.first, transfer.last):
            progress = min(progress, flows[index].delivered / flows[index].size)
            left = max(left, flows[index].size - flows[index].delivered)
        transfer.progress, transfer.done = progress, left < 1.0
        any_done |= transfer.done
    return any_done
