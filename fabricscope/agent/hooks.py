"""The part that runs in the training threads. It takes the time, queues a note, and waits for nothing."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from fabricscope.agent.calls import Call, Step
from fabricscope.agent.settings import Member
from fabricscope.agent.taps import Group, tap

MOST_CALLS = 20_000
_MOST_HELD_BYTES = 256 * 2**20


class Hooks:
    def __init__(self, give_up: Callable[[Exception], None]) -> None:
        self.calls: deque[Call] = deque()
        self.steps: deque[Step] = deque()
        self.member: Member | None = None
        """Known from the first collective on."""
        self.dropped = 0
        self.released_bytes = self.held_bytes = 0
        """In all so far. Each is added to by one thread only."""
        self.on = True
        self._give_up, self._step = give_up, Step(0)
        self._seqs: Counter[tuple[str, str]] = Counter()
        self._gpu: Any = None
        self._optimizer: Callable[[], Any] = lambda: None
        self._others: weakref.WeakSet[Any] = weakref.WeakSet()
        self._by_hand = False
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))
        self.end_step_by_hand: Callable[[], None] = torch.compiler.disable(self._end_step_by_hand)
        self.tap = tap(self)

    def enter(self, op: str, group: Group, tensors: list[Any], is_async: bool, peer: Any) -> Call | None:
        try:
            return self._enter(op, group, tensors, is_async, peer) if self.on else None
        except Exception as error:  # noqa: BLE001 - the collective must run
            self._give_up(error)
            return None

    def issued(self, call: Call, work: Any, group: Group) -> None:
        try:
            self._follow(call, work, group)
        except Exception as error:  # noqa: BLE001
            self._give_up(error)

    def _enter(self, op: str, group: Group, tensors: list[Any], is_async: bool, peer: Any) -> Call | None:
        # A barrier may come without a tensor.
        on_gpu = tensors[0].is_cuda if tensors else self._gpu is not None
        if (_capturing() if on_gpu else tensors and not tensors[0].is_cpu) or (op == "recv" and peer < 0):
            return None
        if self.member is None:
            if not dist.is_initialized():
                return None
            store = dist.distributed_c10d._get_default_store()
            self.member = Member(dist.get_rank(), dist.get_world_size(), store, time.time_ns())
        name, n_ranks = group.name, group.size
        if op in ("send", "recv"):
            ends = self.member.rank, dist.get_global_rank(group.handle(), peer)
            name, n_ranks = "{}:{}>{}".format(name, *(ends if op == "send" else ends[::-1])), 2
        self._seqs[name, op] = seq = self._seqs[name, op] + 1
        size = None if op == "barrier" else sum([tensor.numel() * tensor.element_size() for tensor in tensors])
        backward = torch._C._current_graph_task_id()
        call = Call(name, op, seq, n_ranks, size, self._step.number, time.time_ns(), is_async, backward)
        if on_gpu and not group.is_gloo:
            self._gpu = tensors[0].device if tensors else self._gpu
            call.stream, call.start_event = self._gpu_event()
        else:
            call.start_ns = call.issued_ns
        if len(self.calls) >= MOST_CALLS:
            self._drop()
            return None
        # Before it is issued, as that may block: NCCL connects its ranks at their first collective.
        self.calls.append(call)
        if len(self._step.calls) < MOST_CALLS:
            self._step.calls.append(call)
        else:
            self._step.whole = False
        return call

    def _follow(self, call: Call, work: Any, group: Group) -> None:
        if call.stream is not None and not call.is_async:
            call.end_event = self._gpu_event()[1]  # it runs on the caller's own stream
            return
        # A GPU's future is done as soon as the collective is queued.
        on_cpu = call.stream is None and (call.op != "barrier" or group.is_gloo)
        if on_cpu and work is not None and call.op not in ("send", "recv"):
            try:
                work.get_future().add_done_callback(call.finish)
            except RuntimeError:  # it has no future
                call.group, call.work = group.handle(), work
            return
        # No callback on a GPU: it would make one of the streams that PyTorch shares out wait for the collective.
        # Gradients outlive their all-reduce anyway.
        held = 0 if call.op == "all_reduce" and call.backward >= 0 else call.bytes or 0
        if work is None or self.held_bytes + held - self.released_bytes > _MOST_HELD_BYTES:
            call.failed = True
            self._drop()
        else:
            self.held_bytes += held
            call.held_bytes, call.group, call.work = held, group.handle(), work

    def _drop(self) -> None:
        self.dropped, self._step.whole = self.dropped + 1, False

    def _gpu_event(self) -> tuple[Any, Any]:
        stream, event = torch.cuda.current_stream(self._gpu), torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return stream, event

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        """Of several optimizers, the first ends the steps, until another takes two steps in one of them."""
        if self._by_hand:
            return
        if self._optimizer() in (None, optimizer) or optimizer in self._others:
            self._optimizer = weakref.ref(optimizer)
            self._others.clear()
            self._end_step()
        else:
            self._others.add(optimizer)

    def _end_step_by_hand(self) -> None:
        self._by_hand = True
        self._end_step()

    def _end_step(self) -> None:
        try:
            if not (self.on and self.member) or (self._gpu and _capturing()):
                return
            step, self._step = self._step, Step(self._step.number + 1)
            step.issued_ns = time.time_ns()
            if self._gpu:
                step.stream, step.end_event = self._gpu_event()
            if len(self.steps) < MOST_CALLS:
                self.steps.append(step)
            else:
                self.dropped += 1
        except Exception as error:  # noqa: BLE001
            self._give_up(error)


def _capturing() -> bool:
    """What goes into a CUDA graph does not run now, and is not seen when it does."""
    return torch.cuda.is_current_stream_capturing()
