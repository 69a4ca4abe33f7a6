"""Aggregates sampled inputs, stores the aggregates, and builds drift reports from them."""
