"""What a command refuses. It prints the message, which names the cause, and exits with 1."""


class Refused(Exception):
    pass


class UnreadableFile(Refused):
    """The message names the file and says what is wrong with it."""


class BadSelection(Refused):
    """The message says what was asked for, and what the files have instead."""
