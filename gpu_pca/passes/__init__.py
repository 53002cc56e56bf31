"""One read of the data is the unit of work: what a pass sums, and how it runs on Dask."""
