"""The two ways a job can go wrong that users are told about in one message."""


class InputError(Exception):
    """What the user asked for cannot be done. The message names the cause and the way out."""


class NothingToSave(InputError):
    """A fix is finished, and has no patch to put into a model."""


class JobError(Exception):
    """A job could not go on. What it had finished is kept."""


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
