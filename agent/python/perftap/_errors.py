"""What can go wrong. Each message names the cause and the remedy."""


class Error(RuntimeError):
    """Anything that perftap could not do."""


class UsageError(Error, ValueError):
    """A name or an option cannot be used, or calls came in the wrong order."""


class NoSession(Error):
    """There is no such session, its job has ended, or no agent measures this process."""


class NoAnswer(Error):
    """Some agent did not answer."""


class Unavailable(Error):
    """This machine cannot count the event, or this user may not."""
