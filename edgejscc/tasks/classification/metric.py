"""Top-1 accuracy in percent, and confusion matrices."""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from edgejscc.tasks.base import Metric, Sample, Scores
from edgejscc.tasks.classification.result import Classification


class AccuracyMetric(Metric[Classification]):
    """Top-1 accuracy on samples whose ground truth is a class index.

    Attributes:
        sample_counts: The number of samples of each true class, lost frames included.
    """

    def __init__(self, class_count: int) -> None:
        self.sample_counts = np.zeros(class_count)
        self._confusions: Counter[tuple[int, int]] = Counter()

    def update(self, sample: Sample, prediction: Classification | None) -> None:
        self.sample_counts[sample.ground_truth] += 1
        if prediction is not None:
            self._confusions[sample.ground_truth, prediction.index] += 1

    def build_confusion_matrix(self) -> NDArray[np.float64]:
        """Return the counts of received samples, by true class (row) and predicted class."""
        class_count = len(self.sample_counts)
        matrix = np.zeros((class_count, class_count))
        for cell, count in self._confusions.items():
            matrix[cell] = count
        return matrix

    def compute(self) -> Scores:
        """Return `accuracy`, and `balanced_accuracy`: the mean over the classes with samples."""
        correct_counts = self.build_confusion_matrix().diagonal()
        has_samples = self.sample_counts > 0
        recalls = correct_counts[has_samples] / self.sample_counts[has_samples]
        return {
            "accuracy": float(100 * correct_counts.sum() / self.sample_counts.sum()),
            "balanced_accuracy": float(100 * recalls.mean()),
        }


class ExpectedAccuracyMetric(Metric[Classification]):
    """Accuracy on samples whose ground truth is a class index or a vector of probabilities.

    Against probabilities, a prediction scores the probability of the class that it selects.
    """

    def __init__(self) -> None:
        self._scores: list[float] = []

    def update(self, sample: Sample, prediction: Classification | None) -> None:
        if prediction is None:
            self._scores.append(0.0)
        elif isinstance(sample.ground_truth, np.ndarray):
            self._scores.append(float(sample.ground_truth[prediction.index]))
        else:
            self._scores.append(float(sample.ground_truth == prediction.index))

    def compute(self) -> Scores:
        return {"accuracy": 100 * float(np.mean(self._scores))}
