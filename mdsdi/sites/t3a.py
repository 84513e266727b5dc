"""T3A: Iwasawa and Matsuo, "Test-Time Classifier Adjustment Module for Model-Agnostic Domain Generalization", 2021.

The paper answers each batch as it arrives. This is the classifier that it holds after the last one.
"""

import numpy as np

from mdsdi.evaluation.calibration import softmax
from mdsdi.methods.shared.linear import LinearHead, unit_length

SUPPORTS = 100  # the paper's M


def t3a_head(head: LinearHead, features: np.ndarray, most_supports: int = SUPPORTS) -> LinearHead:
    """Each class's template is the mean direction of the surest images taken for it. The weights count as images."""
    from scipy.special import entr

    supports = np.concatenate([head.weight, features])
    probabilities = softmax(head.logits(supports).astype(np.float64))
    surest_first = np.argsort(entr(probabilities).sum(1), kind="stable")
    predicted = probabilities.argmax(1)[surest_first]
    templates = np.zeros_like(head.weight)
    for label in range(len(templates)):
        templates[label] = unit_length(supports[surest_first[predicted == label][:most_supports]]).sum(0)
    return LinearHead(unit_length(templates), np.zeros_like(head.bias))
