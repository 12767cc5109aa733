"""`longtail check`: testing a machine or a cluster before running a long job on it."""
