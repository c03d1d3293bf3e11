"""One process: a batch is diagnosed while the next is read, and the one before is written."""

from functools import partial

from fabricscope.background import Stage
from fabricscope.batch.engines.base import Diagnosis, Verdict
from fabricscope.config import Config
from fabricscope.model.schema import Batch
from fabricscope.recorder import Recorder


class LocalEngine:
    def __init__(self, config: Config, recorder: Recorder) -> None:
        self._recorder, self._diagnosis = recorder, Diagnosis(config)
        self._correlator = Stage("correlator")

    def push(self, batch: Batch) -> None:
        digest = self._recorder.take(batch)
        if digest.rows:
            self._describe()
        self._correlator.start(partial(self._diagnosis.feed, digest))
        if self._recorder.commits_owed:
            self._recorder.write()

    def finish(self) -> Verdict:
        self._describe()
        self._recorder.write(last=True)
        self._recorder.sum_up()
        self._correlator.wait()
        verdict = self._diagnosis.finish()
        self._recorder.writer.wait()
        return verdict

    def close(self) -> None:
        self._correlator.close()

    def _describe(self) -> None:
        if static := self._recorder.changed_static():
            self._correlator.start(partial(self._diagnosis.describe, static))
