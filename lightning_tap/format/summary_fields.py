"""The entries of a record of `stats`, and of `moments`."""

LOWEST_EDGE, HIGHEST_EDGE, EDGE_STEP = -40, 24, 2
"""The histogram's edges, as powers of two."""

STATS_FIELDS = (
    *("count", "mean", "std", "min", "max", "norm", "zero", "nonfinite", "neginf"),
    *(f"below_2^{edge}" for edge in range(LOWEST_EDGE, HIGHEST_EDGE + 1, EDGE_STEP)),
    "below_inf",
)

MOMENTS_FIELDS = ("count", "mean", "std", "rms", "min", "max", "norm")

SUMMARY_FIELDS = {"stats": STATS_FIELDS, "moments": MOMENTS_FIELDS}
"""The reductions that turn any tensor into one float32 vector, with the names of its entries."""
