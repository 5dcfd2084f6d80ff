"""Runs recorded traffic through the installed vLLM's scheduler, on a virtual clock.

Only `engine` and `device` import vLLM, and only in the process that `process` starts.
"""
