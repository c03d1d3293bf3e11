"""The part that runs in the training threads. It takes the time, queues a note, and waits for nothing.

Every collective passes PyTorch's dispatcher as an operator of `c10d`, whether Python, DDP or compiled code calls it,
and whichever backend then runs it. So that is where they are seen. The Flight Recorder would not do: it has no end
times on gloo, is copied whole at each look, and moved to another ring when PyTorch 2.15 replaced its NCCL backend.
"""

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

# By op: the place of the argument whose size counts, and the operators.
_OPERATORS = {
    "all_reduce": (0, "allreduce_ allreduce_coalesced_"),
    "all_gather": (0, "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_"),
    "reduce_scatter": (1, "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
    "all_to_all": (1, "alltoall_ alltoall_base_"),
    "broadcast": (0, "broadcast_"),
    "reduce": (0, "reduce_"),
    "gather": (1, "gather_ gather_into_tensor_"),
    "scatter": (0, "scatter_"),
    "barrier": (0, "barrier"),
    "send": (0, "send"),
    "recv": (0, "recv_"),
}
MOST_CALLS = 20_000
_MOST_HELD_BYTES = 256 * 2**20
_KEY = torch.DispatchKey.BackendSelect


class Hooks:
    def __init__(self, give_up: Callable[[Exception], None]) -> None:
        self.calls: deque[Call] = deque()
        self.steps: deque[Step] = deque()
        self.member: Member | None = None
        """Known from the first collective on."""
        self.dropped = 0
        self.released_bytes = self._held_bytes = 0
        """Each is added to by one thread only."""
        self.on = True
        self._give_up, self._step = give_up, Step(0)
        self._seqs: Counter[tuple[str, str]] = Counter()
        self._gpu: Any = None
        self._optimizer: Callable[[], Any] = lambda: None
        self._others: weakref.WeakSet[Any] = weakref.WeakSet()
        self._by_hand = False
        self._library = torch.library.Library("c10d", "IMPL")
        for op, (sized, names) in _OPERATORS.items():
            for name in (name for name in names.split() if hasattr(torch.ops.c10d, name)):
                kernel = self._kernel(getattr(torch.ops.c10d, name).default, op, sized)
                self._library.impl(name, torch.compiler.disable(kernel), _KEY.name, with_keyset=True)
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))
        self.end_step_by_hand: Callable[[], None] = torch.compiler.disable(self._end_step_by_hand)

    def _kernel(self, operator: Any, op: str, sized: int) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]
        group_at, async_at = (
            names.index("process_group"),
            names.index("async_op") if "async_op" in names else len(names),
        )

        def kernel(keys: Any, *args: Any, **named: Any) -> Any:
            call = None
            try:
                if self.on:
                    # Arguments that have their defaults are left out. Before there was `async_op`, all calls were.
                    is_async = len(args) <= async_at or args[async_at]
                    call = self._enter(op, args[group_at], args[sized], is_async, args[group_at + 1 :])
            except Exception as error:  # noqa: BLE001 - the collective must run
                self._give_up(error)
            try:
                result = operator.redispatch(keys.remove(_KEY), *args, **named)
            except BaseException:
                if call:
                    call.failed = True
                raise
            try:
                if call:
                    self._follow(call, result[-1] if isinstance(result, tuple) else result)
            except Exception as error:  # noqa: BLE001
                self._give_up(error)
            return result

        return kernel

    def _enter(self, op: str, boxed: Any, tensors: Any, is_async: bool, rest: tuple[Any, ...]) -> Call | None:
        tensors = _flat(tensors)
        on_gpu = bool(tensors) and tensors[0].is_cuda
        if _capturing() if on_gpu else not (tensors and tensors[0].is_cpu):
            return None
        if self.member is None:
            if not dist.is_initialized():
                return None
            store = dist.distributed_c10d._get_default_store()
            self.member = Member(dist.get_rank(), dist.get_world_size(), store, time.time_ns())
        group = dist.ProcessGroup.unbox(boxed)
        name, n_ranks = group.group_name, group.size()
        if op in ("send", "recv"):
            ends = self.member.rank, dist.get_global_rank(group, rest[0])
            name, n_ranks = "{}:{}>{}".format(name, *(ends if op == "send" else ends[::-1])), 2
        self._seqs[name, op] = seq = self._seqs[name, op] + 1
        size = None if op == "barrier" else sum([tensor.numel() * tensor.element_size() for tensor in tensors])
        backward = torch._C._current_graph_task_id()
        call = Call(name, op, seq, n_ranks, size, self._step.number, time.time_ns(), is_async, backward)
        if on_gpu and group.name() != "gloo":
            self._gpu = tensors[0].device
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

    def _follow(self, call: Call, boxed: Any) -> None:
        if call.stream is not None and not call.is_async:
            call.end_event = self._gpu_event()[1]  # it runs on the caller's own stream
            return
        work = dist.Work.unbox(boxed)
        if call.stream is None and work is not None and call.op not in ("send", "recv"):
            try:
                work.get_future().add_done_callback(lambda future: call.finish(future, time.time_ns()))
            except RuntimeError:  # it has no future
                call.work = work
            return
        # No callback on a GPU: it would make one of the streams that PyTorch shares out wait for the collective.
        # Gradients outlive their all-reduce anyway.
        held = 0 if call.op == "all_reduce" and call.backward >= 0 else call.bytes or 0
        if work is None or self._held_bytes + held - self.released_bytes > _MOST_HELD_BYTES:
            call.failed = True
            self._drop()
        else:
            self._held_bytes += held
            call.held_bytes, call.work = held, work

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


def _flat(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list):
        return [tensors]
    return [tensor for some in tensors for tensor in some] if tensors and isinstance(tensors[0], list) else tensors


def _capturing() -> bool:
    """What goes into a CUDA graph does not run now, and passes no dispatcher when it does."""
    return torch.cuda.is_current_stream_capturing()
