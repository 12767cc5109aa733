"""All that passes between processes: the group, replicas, ZeRO and stopping."""
