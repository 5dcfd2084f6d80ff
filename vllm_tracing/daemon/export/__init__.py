"""What leaves the export process: spans, metrics, and the ways to deliver them."""
