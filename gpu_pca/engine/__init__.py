"""Joins a source, a device, a plan and a solver into a job. The estimator and the command line sit on this."""
