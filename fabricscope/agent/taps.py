"""Where collectives are seen: above the backends, whether Python, DDP or compiled code calls them.

A process group has hooks for that. An older PyTorch has none, but there too every collective passes the dispatcher as
an operator of `c10d`. The Flight Recorder would not do: it has no end times on gloo, is copied whole at each look, and
moved to another ring when PyTorch 2.15 replaced its NCCL backend.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from fabricscope.agent.calls import Call

# By op: how its name starts in a hook, whether its output has the size that counts, and its operators.
_OPS = {
    "all_reduce": ("ALLREDUCE", False, "allreduce_ allreduce_coalesced_"),
    "all_gather": (
        "ALLGATHER",
        True,
        "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_",
    ),
    "reduce_scatter": (
        "REDUCE_SCATTER",
        False,
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": ("ALLTOALL", False, "alltoall_ alltoall_base_"),
    "broadcast": ("BROADCAST", False, "broadcast_"),
    "reduce": ("REDUCE", False, "reduce_"),
    "gather": ("GATHER", False, "gather_"),
    "scatter": ("SCATTER", True, "scatter_"),
    "barrier": ("BARRIER", False, "barrier"),
    "send": ("SEND", False, "send"),
    "recv": ("RECV", True, "recv_"),
}
_HOOK_ID = int.from_bytes(b"FSCP", "big")


class Group(NamedTuple):
    """Each call into PyTorch costs microseconds, so what does not change is asked once."""

    name: str
    size: int
    is_gloo: bool
    handle: Callable[[], Any]

    @classmethod
    def of(cls, group: Any) -> "Group":
        return cls(group.group_name, group.size(), group.name() == "gloo", weakref.ref(group))


class Listener(Protocol):
    """Neither method raises."""

    def enter(self, op: str, group: Group, tensors: list[Any], is_async: bool, peer: Any) -> Call | None: ...

    def issued(self, call: Call, work: Any, group: Group) -> None: ...


def tap(listener: Listener) -> "GroupHooks | Operators":
    return (GroupHooks if hasattr(dist.ProcessGroup, "register_pre_hook") else Operators)(listener)


class GroupHooks:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._groups = listener, weakref.WeakSet[Any]()
        self._issuing: dict[int, Call | None] = {}
        """By thread."""
        self._ops = {
            member.value: next(
                ((op, output) for op, (start, output, _) in _OPS.items() if name.startswith(start)), None
            )
            for name, member in torch._C._distributed_c10d.HookOpName.__members__.items()
        }
        # Ranks count a group's collectives alike only if each has its hooks from the start.
        c10d, register = dist.distributed_c10d, dist.distributed_c10d._register_process_group

        def register_with_hooks(name: str, group: Any) -> None:
            register(name, group)
            self._hook(group)

        for group in c10d._world.pg_map:
            self._hook(group)
        c10d._register_process_group = register_with_hooks

    def close(self) -> None:
        """A group may outlive the interpreter, and its hooks must not."""
        for group in self._groups:
            group.unregister_pre_hook(_HOOK_ID)
            group.unregister_post_hook(_HOOK_ID)

    def _hook(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            return
        known, issuing = Group.of(group), self._issuing

        def before(args: Any) -> None:
            if raised := issuing.pop(thread := threading.get_ident(), None):
                raised.failed = True
            if kind := self._ops[args.name.value]:
                op, output = kind
                tensors = (output and args.output_tensors) or args.input_tensors or args.output_tensors
                peer = args.root if op in ("send", "recv") else None
                issuing[thread] = self._listener.enter(op, known, tensors, args.async_op, peer)

        def after(args: Any) -> None:
            if call := issuing.pop(threading.get_ident(), None):
                self._listener.issued(call, args.work, known)

        group.register_pre_hook(_HOOK_ID, torch.compiler.disable(before))
        group.register_post_hook(_HOOK_ID, torch.compiler.disable(after))
        self._groups.add(group)


class Operators:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._key = listener, torch.DispatchKey.BackendSelect
        self._library = torch.library.Library("c10d", "IMPL")
        for op, (_, output, names) in _OPS.items():
            for name in (name for name in names.split() if hasattr(torch.ops.c10d, name)):
                kernel = self._kernel(getattr(torch.ops.c10d, name).default, op, output)
                self._library.impl(name, torch.compiler.disable(kernel), self._key.name, with_keyset=True)

    def close(self) -> None:
        """PyTorch takes the kernels out itself."""

    def _kernel(self, operator: Any, op: str, output: bool) -> Callable[..., Any]:
        """Its arguments are the outputs unless it works in place, the inputs, the group, and then any peer."""
        names = [argument.name for argument in operator._schema.arguments]
        at, async_at = names.index("process_group"), [*names, "async_op"].index("async_op")

        def kernel(keys: Any, *args: Any) -> Any:
            # Arguments that have their defaults are left out. Before there was `async_op`, all calls were.
            handle = dist.ProcessGroup.unbox(args[at])
            group, is_async = Group.of(handle), len(args) <= async_at or args[async_at]
            peer = args[at + 1] if op in ("send", "recv") else None
            call = self._listener.enter(op, group, _flat(args[0 if output else at - 1]), is_async, peer)
            try:
                result = operator.redispatch(keys.remove(self._key), *args)
            except BaseException:
                if call:
                    call.failed = True
                raise
            if call:
                self._listener.issued(call, dist.Work.unbox(result[-1] if isinstance(result, tuple) else result), group)
            return result

        return kernel


def _flat(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list):
        return [tensors]
    return [tensor for some in tensors for tensor in some] if tensors and isinstance(tensors[0], list) else tensors
