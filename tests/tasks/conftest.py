"""Fixtures that the tests of several tasks share."""

import pytest

from edgejscc.evaluation.evaluator import Evaluator


@pytest.fixture
def score_samples():
    """`score_samples(pair, samples, points)` is the gate metric's score at each operating point."""

    def score(pair, samples, points):
        encoder, decoder = pair
        task = encoder.task
        samples = task.add_pseudo_labels(
            samples, lambda sample: decoder.decode(encoder.encode(sample.source.pixels))
        )
        evaluator = Evaluator(encoder, decoder, points, lambda: task.create_gate_metric(samples))
        for seed, sample in enumerate(samples):
            evaluator.update(sample, [seed])
        return [score for (scores,) in evaluator.compute() for score in scores.values()]

    return score
