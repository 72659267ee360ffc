"""Prints, as JSON, each scalar's steps and values as TensorBoard reads them from a folder."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# Left to itself, TensorBoard would thin the steps, and hide one that came twice.
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
print(json.dumps({tag: [[it.step, it.value] for it in events.Scalars(tag)] for tag in events.Tags()["scalars"]}))
