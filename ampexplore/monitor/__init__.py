"""Watches, records and replays the steps of a real training loop, whose effects must stand.

How `ampexplore run --watch` catches a step, in the order in which to read the files:

1. `step_finder.py` patches torch, and tells from the calls of modules, backward and optimizers where each step of the
   script begins and ends.
2. `script_steps.py` listens to it. Nobody knows yet which step will go wrong, so every step is made ready to run again:
   `taper.py` writes its outermost calls onto a `Tape`, and a `Rewind` notes what they start from. That is cheap, since
   no op is recorded and no weight is copied.
3. `monitor.py` is told each fact of the step as it appears: the loss, the gradients, the weights after the update. A
   step with a bad fact becomes a `Suspect`.
4. At the next moment when a model may run, which is usually right after backward and before the update, the monitor
   settles its suspects. `replaying.py` runs the step again under the recorder, from its `Rewind`. That clears the
   step, as it does a scaler's search for its scale, or else gives a `Fault`.
5. If no replay shows the cause, the monitor records the next steps as they run (`observation.py`), or replays the step
   after the script has ended. It also records a few healthy steps (`sampling.py`), for faults that leave all finite.
6. Each fault goes to `api/script/watched.py` as soon as it is known, with one of three outcomes:
   - A replay shows its cause. That is diagnosed, and the report is written.
   - A recording of a real step shows its cause. The report is written from that, and nothing runs again.
   - Neither does, so it is only announced, with its doubt or its notes. That comes before the search of 5, which may
     bring the fault here a second time.

Watching ends once the monitor has a fault and searches no further. The script goes on unless `--stop` was given.

`ax.watch` has the same monitor. In the place of 1 and 2 it has `guard_steps.py`, whose step is one call of a function.
`ax.record` and `run --step` have no monitor: `block.py` records the one real step that was asked for.
"""
