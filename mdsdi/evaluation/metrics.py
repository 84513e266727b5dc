"""Measures of a classifier, in percent. They need only NumPy, so that a training run can select by them."""

import numpy as np

CALIBRATION_BINS = 15


def balanced_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean recall of the classes that occur."""
    return 100 * float(np.mean([np.mean(predictions[labels == label] == label) for label in np.unique(labels)]))


def macro_f1(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    classes = 1 + max(labels.max(), predictions.max())
    right = np.bincount(labels[labels == predictions], minlength=classes)
    named = np.bincount(labels, minlength=classes) + np.bincount(predictions, minlength=classes)
    return 100 * float(np.mean(2 * right[named > 0] / named[named > 0]))


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """How far confidence is from accuracy, over equal bins of confidence, each weighted by its images."""
    confidence = probabilities.max(1)
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int)
    excess = np.bincount(bins, confidence - (probabilities.argmax(1) == labels))
    return 100 * float(np.abs(excess).sum() / len(labels))


SELECTION_METRICS = {"balanced_accuracy": balanced_accuracy, "macro_f1": macro_f1}
