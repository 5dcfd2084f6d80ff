"""What all records have in common."""

import msgspec


class Values(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A JSON array on the wire. It holds only plain values, so it is never part of a cycle."""


class Message(Values, frozen=True, tag=True):
    """A record or a command. On the wire, its class's name comes first."""
