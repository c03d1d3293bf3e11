"""`fabricscope whatif`: load after failures, and the ranking of all single ones."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fabricscope.cli.output import Format, FormatOption, note
from fabricscope.cli.planning_options import Down, Failover, From, Last, To
from fabricscope.model.errors import InputError

if TYPE_CHECKING:
    from fabricscope.analytics.capacity.settings import Routing
    from fabricscope.analytics.capacity.study import Study

_DEMAND, _ROUTING, _REPORT = "Demand", "Routing", "Report"
Split = Literal["equal", "weighted", "adaptive", "hashed"]
Links = Literal["all", "fabric"]
Order = Literal["harm", "load", "lost", "slowdown"]


def command(
    topology: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Links, as a file or a capture; or a preset, such as dual-plane:full."),
    ] = None,
    fail: Annotated[
        list[str] | None, typer.Option(metavar="DEVICE[:PORT]", help="A device or link that fails. Repeatable.")
    ] = None,
    fail_plane: Annotated[
        list[str] | None, typer.Option(metavar="PLANE", help="A plane that fails. Repeatable.")
    ] = None,
    down: Down = None,
    demand: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rows of src, dst and gbps.", rich_help_panel=_DEMAND)
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(help="Every host sends this share of its line rate to other leaves.", rich_help_panel=_DEMAND),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Take demand, and what is down, from telemetry.", rich_help_panel=_DEMAND),
    ] = None,
    last: Last = None,
    start: From = None,
    end: To = None,
    routing: Annotated[
        Split, typer.Option(help="How traffic splits over shortest paths.", rich_help_panel=_ROUTING)
    ] = "equal",
    failover: Failover = "host",
    flows: Annotated[
        int | None,
        typer.Option(
            help="When hashed: flows for each host, or row of --demand (default: 4).", rich_help_panel=_ROUTING
        ),
    ] = None,
    max_utilization: Annotated[
        float | None,
        typer.Option(
            help="Exit with 1 unless links are known to stay within this, and no job or traffic is cut off.",
            rich_help_panel=_REPORT,
        ),
    ] = None,
    links: Annotated[
        Links | None,
        typer.Option(
            help="Judge by all links, or by those between switches (the default for measured demand).",
            rich_help_panel=_REPORT,
        ),
    ] = None,
    sort: Annotated[
        Order,
        typer.Option(
            help="What a ranking is ordered by. Harm is jobs stopped, traffic lost, then load.", rich_help_panel=_REPORT
        ),
    ] = "harm",
    every: Annotated[
        bool, typer.Option("--all", help="List every link or failure, not only the worst.", rich_help_panel=_REPORT)
    ] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Load after failures. With none named, rank all single failures."""
    from fabricscope.analytics.capacity.settings import Routing
    from fabricscope.cli.whatif_report import print_load, print_ranking
    from fabricscope.model.settings import validate

    if max_utilization is not None and not (math.isfinite(max_utilization) and 0 < max_utilization <= 10):
        raise InputError("--max-utilization is a share of line rate, above 0 and at most 10: write 90% as 0.9")
    if flows is not None and routing != "hashed":
        raise InputError("--flows goes with --routing hashed")
    chosen = {"split": routing, "failover": failover} | ({} if flows is None else {"flows": flows})
    study = _study(topology, demand, load, store, (last, start, end), validate(Routing, chosen, "whatif"))
    fabric_only = study.fabric_only if links is None else links == "fabric"
    study = replace(study, fabric=study.fabric.without(down or ()), fabric_only=fabric_only)
    if fail or fail_plane:
        breach = print_load(study, fail or [], fail_plane or [], max_utilization, every, output)
    else:
        breach = print_ranking(study, sort, max_utilization, every, output)
    if breach:
        note(f"gate failed: {breach}")
        raise typer.Exit(1)


def _study(
    design: str | None,
    demand: Path | None,
    load: float | None,
    store: str | None,
    period: tuple[str | None, str | None, str | None],
    routing: "Routing",
) -> "Study":
    from fabricscope.analytics.capacity.fabric import FabricState
    from fabricscope.analytics.capacity.study import Study, current_fabric
    from fabricscope.analytics.capacity.workload.demand import from_table, uniform
    from fabricscope.analytics.capacity.workload.placed import running_at
    from fabricscope.cli.designs import load_design, recent_period, topology_of
    from fabricscope.ingest.readers import read_table
    from fabricscope.ingest.store import Store
    from fabricscope.model.tables import DEMAND, PLACEMENT

    if demand is not None and load is not None:
        raise InputError("give --demand or --load, not both")
    if demand is None and load is None and store is None:
        raise InputError("say where demand comes from: --demand FILE, --load 0.7 or --store DIR")
    if any(period) and store is None:
        raise InputError("--last, --from and --to go with --store")
    tables = {} if design is None else load_design(design)
    topology = None if design is None else topology_of(tables)
    if store is not None:
        opened = Store.open(store)
        start_ns, end_ns = recent_period(opened, *period)
        if demand is None and load is None:
            return Study.from_store(opened, start_ns, end_ns, routing, topology)
        fabric = current_fabric(opened, start_ns, end_ns, topology)
    elif topology is None:
        raise InputError("say which fabric: --topology FILE or --store DIR")
    else:
        placement = PLACEMENT.complete(tables.get(PLACEMENT.name, PLACEMENT.empty()))
        fabric = FabricState.of(topology).running(running_at(placement, time.time_ns()))
    if demand is None:
        return Study(fabric, uniform(fabric, load or 0.0), routing)
    return Study(
        fabric, from_table(fabric.topology, read_table(demand, DEMAND.name)[DEMAND.name], str(demand)), routing
    )
