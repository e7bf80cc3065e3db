"""The log, as TensorBoard reads it."""

import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError


class TensorBoard(Callback):
    """One event file, which a resumed run writes anew from its log."""

    def __init__(self, folder: Path) -> None:
        if find_spec("tensorboard") is None:
            raise TcplError("--tensorboard needs one more package: pip install tensorboard")
        self.file, self._written = folder / "events.out.tfevents.tcpl", 0

    def on_log(self, training: Training, record: dict[str, Any]) -> None:
        if ranks.rank() > 0:
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard.summary import scalar

        self.file.parent.mkdir(exist_ok=True)
        if not self._written:
            RUN_OUTPUT.mark_growing(self.file)
        with self.file.open("ab" if self._written else "wb") as stream:
            for logged in training.records[self._written :]:
                values = {f"loss/{name}": value for name, value in logged["losses"].items()}
                values |= {f"pseudo-labels/{name}": logged[name] for name in logged.keys() - {"step", "losses"}}
                for name, value in values.items():
                    event = Event(wall_time=time.time(), step=logged["step"], summary=scalar(name, value))
                    RecordWriter(stream).write(event.SerializeToString())
        self._written = len(training.records)
