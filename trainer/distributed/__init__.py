"""Everything that ranks exchange: collectives, DDP and ZeRO, synchronised batch norm, and requests to stop."""
