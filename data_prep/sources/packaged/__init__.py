"""Readers for packaged datasets: WebDataset, Parquet, published datasets and shard sets."""
