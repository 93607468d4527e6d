"""A slide's embedded colour profile."""

from openslide import AbstractSlide
from PIL import ImageCms

DAMAGED = "(damaged)"


def profile_name(slide: AbstractSlide) -> str | None:
    try:
        profile = slide.color_profile
        return (ImageCms.getProfileDescription(profile).strip() or "(unnamed)") if profile else None
    except ImageCms.PyCMSError:
        return DAMAGED


def to_srgb(slide: AbstractSlide) -> ImageCms.ImageCmsTransform | None:
    """For RGBA regions, by the profile's own rendering intent. None without a profile."""
    if (profile := slide.color_profile) is None:
        return None
    intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
    return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGBA", "RGBA", intent)
