from tempfile import TemporaryDirectory

from fabricscope.cli.output import note
from fabricscope.model.units import SECOND


def command() -> None:
    """Compile the simulator and the capacity studies now, so that their first use does not have to."""
    from fabricscope.analytics.capacity.study import Study
    from fabricscope.batch.analysis import analyze_batches
    from fabricscope.config import Config
    from fabricscope.ingest.store import Store
    from fabricscope.synth.scenario import load_scenario
    from fabricscope.synth.simulation import Simulation

    note("Compiling, which takes about 20 s the first time.")
    simulation = Simulation(load_scenario("demo"))
    with TemporaryDirectory(prefix="fabricscope-compile-") as scratch:
        store = Store.create(scratch)
        analyze_batches([simulation.static, simulation.advance(10 * SECOND)], Config(), store)
        Study.from_store(store).rank()
    note("Compiled.")
