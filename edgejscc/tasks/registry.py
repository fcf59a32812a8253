"""The registry of tasks."""

from __future__ import annotations

from typing import Any

from edgejscc.bundle import Manifest
from edgejscc.enums import TaskType
from edgejscc.tasks.base import Task


def get_task_class(task_type: TaskType) -> type[Task[Any]]:
    """Return the class of `task_type`. Only that task is imported, which shortens start-up.

    mypy checks that every `TaskType` has a case, and that its class is a `Task`.
    """
    match task_type:
        case TaskType.RECONSTRUCTION:
            from edgejscc.tasks.reconstruction.task import ReconstructionTask

            return ReconstructionTask
        case TaskType.CLASSIFICATION:
            from edgejscc.tasks.classification.task import ClassificationTask

            return ClassificationTask
        case TaskType.DETECTION:
            from edgejscc.tasks.detection.task import DetectionTask

            return DetectionTask


def create_task(manifest: Manifest) -> Task[Any]:
    """Return the task of the model that `manifest` describes."""
    return get_task_class(manifest.output)(manifest)
