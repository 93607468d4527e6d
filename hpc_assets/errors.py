"""What goes wrong: errors that stop a step, and problems that are reported while it goes on."""

from dataclasses import dataclass


class StudyError(Exception):
    """A fault that the user can mend. The message names the cause and the next step."""


class NotEstimableError(Exception):
    """The data cannot give this statistic. The message names the cause; other analyses go on."""


@dataclass(frozen=True)
class Problem:
    subject: str
    """The slide, patient, column or file concerned."""
    message: str
    """The cause, what was done about it, and the next step."""
