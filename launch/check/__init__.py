"""`longtail check`: testing a machine or a cluster before a long job is trusted to it."""
