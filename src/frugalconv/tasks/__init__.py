"""What differs between classification, segmentation and super-resolution."""

from frugalconv.runs.config import RunConfig
from frugalconv.tasks.base import Task
from frugalconv.tasks.classification import ClassificationTask
from frugalconv.tasks.segmentation import SegmentationTask
from frugalconv.tasks.super_resolution import SuperResolutionTask

__all__ = ["TASK_REGISTRY", "Task", "create_task"]

TASK_REGISTRY: dict[str, type[Task]] = {
    "classify": ClassificationTask,
    "segment": SegmentationTask,
    "upscale": SuperResolutionTask,
}


def create_task(config: RunConfig) -> Task:
    return TASK_REGISTRY[config.task](config)
