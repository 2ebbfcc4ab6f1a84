"""Validation, dtypes, datasets in memory or streamed, and blocked reductions over rows."""
