"""Import OpenCV with logging disabled and at most this process's thread count."""

import cv2

from sparsefold.common.threads import get_thread_count

__all__ = ["cv2"]

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
cv2.setNumThreads(min(cv2.getNumThreads(), get_thread_count()))
