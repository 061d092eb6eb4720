"""The soak test: many flows on one cluster, under faults that a seeded generator draws."""
