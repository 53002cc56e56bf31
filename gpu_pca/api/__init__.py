"""The Python interface: the scikit-learn estimator and what stands beside it."""
