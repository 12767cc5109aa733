"""Sources into shard sets; opening, checking and staging a shard set."""
