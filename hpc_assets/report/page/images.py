"""Pictures as data: URIs, so that the page loads nothing."""

from base64 import b64encode

import cv2
import numpy as np

_LARGE_PNG_BYTES = 300_000
_QUALITY = 75


def jpeg_uri(jpeg: bytes) -> str:
    return _uri("jpeg", jpeg)


def figure_uri(png: bytes) -> str:
    """A figure of tiles takes megabytes as a PNG. Its file beside the report stays lossless."""
    if len(png) > _LARGE_PNG_BYTES:
        pixels = np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR))
        options = [cv2.IMWRITE_JPEG_QUALITY, _QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        jpeg = cv2.imencode(".jpg", pixels, options)[1].tobytes()
        if len(jpeg) < len(png) / 2:
            return jpeg_uri(jpeg)
    return _uri("png", png)


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"
