"""Float32 partitions on GPU workers: packing, scatter and memory tiers. It knows no trainer."""
