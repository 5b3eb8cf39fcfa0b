"""The tables that a pipeline's SQL joins with."""
