"""The three objectives in NumPy. Scores are [rows, outputs]: logits, or a standardised regression target."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.task.tabular.columns import Objective

Array = NDArray[Any]


def expected(objective: Objective, scores: Array) -> Array:
    """The inverse link: probabilities, or the scores themselves."""
    if objective == "regression":
        return scores
    if objective == "binary":
        return 0.5 + 0.5 * np.tanh(scores / 2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def observed(objective: Objective, target: Array, outputs: int) -> Array:
    """The target in the shape of `expected`. Their difference is the gradient of `losses` in the scores."""
    column = target[..., None]
    return (column == np.arange(outputs)).astype(float) if objective == "multiclass" else column


def losses(objective: Objective, scores: Array, target: Array) -> Array:
    """Each row's cross-entropy, or half its squared error."""
    if objective == "regression":
        return np.asarray(np.square(scores[..., 0] - target) / 2)
    if objective == "binary":
        return np.asarray(np.logaddexp(0, scores[..., 0]) - target * scores[..., 0])
    shifted = scores - scores.max(-1, keepdims=True)
    chosen = (shifted * observed(objective, target, scores.shape[-1])).sum(-1)
    return np.asarray(np.log(np.exp(shifted).sum(-1)) - chosen)


def constant_scores(objective: Objective, class_counts: Array) -> Array:
    """[outputs]: the scores that predict the classes' shares, with half a row added to each class."""
    if objective == "regression":
        return np.zeros(1)
    logs = np.log(class_counts + 0.5)
    return np.asarray(logs[1:] - logs[0] if objective == "binary" else logs - logs.mean())
