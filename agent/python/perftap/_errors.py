"""The package's exceptions. The message of each names the cause and the remedy."""


class Error(RuntimeError):
    """perftap could not do something. This is the base class of its other exceptions."""


class UsageError(Error, ValueError):
    """A name or an option is not valid, or calls came in the wrong order."""


class NoSession(Error):
    """There is no such session, its job has ended, or no agent measures this process."""


class NoAnswer(Error):
    """An agent of the session did not answer."""


class Unavailable(Error):
    """This machine cannot count the event, or this user may not."""
