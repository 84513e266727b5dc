"""Linear heads on features, in NumPy: folds, metrics, statistics, calibration and adaptation."""
