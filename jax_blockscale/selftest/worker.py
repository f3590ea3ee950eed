"""Runs checks in a child process.

A kernel that has never run on its card may hang, crash, or corrupt the driver's state for whatever follows.
"""

import enum
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

Task = Callable[[], str]  # a task returns its report's detail, and must be picklable


class Verdict(enum.StrEnum):
    OK = "ok"
    REFUSED = "refused"  # the back end says that it has no kernel for this
    FAILED = "FAILED"


class Report(NamedTuple):
    verdict: Verdict
    detail: str


def attempt(task: Task) -> Report:
    """Runs a task in this process, and turns its result or its exception into a `Report`."""
    try:
        return Report(Verdict.OK, task())
    except Exception as error:
        message = " ".join(str(error).split())[:400]
        if isinstance(error, ValueError) and message.startswith("implementation=") and "cannot run this" in message:
            return Report(Verdict.REFUSED, message)
        return Report(
            Verdict.FAILED, message if isinstance(error, AssertionError) else f"{type(error).__name__}: {message}"
        )


def reports(tasks: Sequence[Task], patience: float) -> Iterator[Report]:
    """Yields a report for each task, waiting up to `patience` seconds.

    After a failure, a new process takes the rest.
    """
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(tasks):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(tasks[done:], sender), daemon=True)
        process.start()
        sender.close()
        try:
            while done < len(tasks):
                try:
                    timed_out = Report(Verdict.FAILED, f"no answer in {patience:g} s")
                    report = receiver.recv() if receiver.poll(patience) else timed_out
                except EOFError:
                    process.join()
                    report = Report(Verdict.FAILED, f"the process ended with code {process.exitcode}")
                done += 1
                yield report
                if report.verdict is Verdict.FAILED:
                    break
        finally:
            process.kill()
            process.join()
            receiver.close()


def _work(tasks: Sequence[Task], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for task in tasks:
        sender.send(attempt(task))
