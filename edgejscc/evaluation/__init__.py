"""Quality over a grid of SNRs and CBRs, and its tables, charts and report.

`Evaluator` encodes a sample, simulates the channel, decodes, and updates one `Metric` for each
operating point and trial. The bundle's `Task` supplies the metric, so nothing here depends on what
a model decodes to. `AccuracyGate` compares two evaluations. The `eval` command compares
`System`s, which are bundles or digital baselines: `summary` reduces their measurements to rows with
confidence intervals, and `outputs` writes those.
"""
