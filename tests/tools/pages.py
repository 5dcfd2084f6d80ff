"""Reads a report without a browser."""

import base64
import gzip
import re


def readable(page):
    """With its data inflated, as JSON."""
    data = re.compile(r'(?<=<script id="data" type="text/plain">)[^<]*')
    return data.sub(lambda found: gzip.decompress(base64.b64decode(found[0])).decode(), page)
