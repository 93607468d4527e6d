"""Processes that depend on one another, so that the first to fail ends them all."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

from hpc_assets.errors import StudyError
from hpc_assets.workers import follow_parent

News = TypeVar("News")

_SECONDS_FOR_A_DEATH_TO_SHOW = 0.5


def run_together(members: Sequence[Callable[[], Iterable[News]]]) -> Iterator[News]:
    """Run each in a process of its own, and yield all that they yield."""
    context = multiprocessing.get_context("spawn")
    processes: dict[Connection, BaseProcess] = {}
    try:
        for member in members:
            pipe, far_end = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(member, far_end), daemon=True)
            with far_end:
                process.start()
            processes[pipe] = process
        running = set(processes)
        while running:
            wait(running)
            for pipe in [pipe for pipe in running if pipe.poll()]:
                try:
                    state, value = pipe.recv()
                except (EOFError, OSError):
                    raise _death(processes[pipe]) from None
                if state == "raised":
                    # Its error may be only that another has died.
                    ended = wait(
                        [p.sentinel for p in processes.values()], _SECONDS_FOR_A_DEATH_TO_SHOW
                    )
                    raise next(
                        (_death(p) for p in processes.values() if p.sentinel in ended), value
                    )
                if state == "yielded":
                    yield value
                else:
                    running.remove(pipe)
    finally:
        for pipe, started in processes.items():
            started.kill()
            started.join()
            pipe.close()


def _death(process: BaseProcess) -> StudyError:
    process.join()
    return StudyError(
        f"A training process died (exit code {process.exitcode}). Run again to resume; if it "
        "recurs, lower compute.training_processes to save memory."
    )


def _serve(member: Callable[[], Iterable[object]], pipe: Connection) -> None:
    follow_parent()
    try:
        for news in member():
            pipe.send(("yielded", news))
        pipe.send(("returned", None))
    except Exception as error:
        error.add_note(f"In the training process:\n{traceback.format_exc()}")
        pipe.send(("raised", error))
    # Leaving would break the others' connections, and their errors would hide this one.
    while True:
        signal.pause()
