"""The HTML pages, charts and tables that present a run, a comparison or images to review."""
