"""Moves records from vLLM's processes to the export process, over a local socket."""


class QueryError(Exception):
    """A command could not get its answer from a server. The message is for the user."""
