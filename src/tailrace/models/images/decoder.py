"""Validates image bytes and normalizes them to a PNG or JPEG that every engine decodes identically.

Engines differ: llama.cpp cannot decode WebP, and most ignore EXIF rotation and transparency, so black text on a
transparent background becomes all black. An image with none of these problems is not re-encoded.
"""

from contextlib import suppress
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tailrace.errors import RequestError, get_first_line
from tailrace.prompts.prompt import Media

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some other Pillow formats run external programs
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP")  # as PNG they would be many times larger
_LOW_DETAIL_SIZE = 512  # pixels per side, as in OpenAI's API
_NORMAL_ORIENTATION = 1


def decode_image(data: bytes, max_pixels: int, *, low_detail: bool = False) -> Media:
    """Decode and normalize `data`. Raises `RequestError`. `max_pixels` is checked from the header, before decoding."""
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise _build_size_error(max_pixels)
            image.load()
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
            should_downscale = low_detail and max(image.size) > _LOW_DETAIL_SIZE
            if _is_normalized(image) and not (should_downscale or is_animated):
                return Media(f"image/{image.format}".lower(), data, image.size)
            normalized = _convert_to_rgb(ImageOps.exif_transpose(image))
            if should_downscale:
                normalized.thumbnail((_LOW_DETAIL_SIZE, _LOW_DETAIL_SIZE))
            output_format, encoded = "jpeg" if image.format in _LOSSY_FORMATS else "png", BytesIO()
            normalized.save(encoded, output_format, quality=95, subsampling=0, compress_level=1)
            return Media(f"image/{output_format}", encoded.getvalue(), normalized.size, is_first_frame=is_animated)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _build_size_error(min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))) from None
    except UnidentifiedImageError:
        raise RequestError("this is not a PNG, JPEG, WebP, GIF or BMP image") from None
    except Exception as error:  # each Pillow decoder raises different types
        raise RequestError(f"the image is corrupt ({get_first_line(error)})") from None


def count_output_pixels(data: bytes, *, low_detail: bool = False) -> int:
    """Return the most pixels that `decode_image` can return, from the header alone. Returns 0 if it would raise."""
    with suppress(Exception), Image.open(BytesIO(data), formats=_FORMATS) as image:
        return min(image.width * image.height, _LOW_DETAIL_SIZE**2) if low_detail else image.width * image.height
    return 0


def _build_size_error(max_pixels: int) -> RequestError:
    return RequestError(f"the image has more than {max_pixels:,} pixels")


def _is_normalized(image: Image.Image) -> bool:
    is_opaque_rgb = image.mode == "RGB" and not image.has_transparency_data
    is_upright = image.getexif().get(ExifTags.Base.Orientation, _NORMAL_ORIENTATION) == _NORMAL_ORIENTATION
    return image.format in ("PNG", "JPEG") and is_opaque_rgb and is_upright


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, composited on white, without metadata."""
    if image.mode.startswith("I"):  # a direct conversion would clip 16-bit values instead of scaling
        image = image.point(lambda value: value / 256)
    rgba_image = image.convert("RGBA")
    normalized = Image.new("RGB", image.size, "white")
    normalized.paste(rgba_image, mask=rgba_image)
    return normalized
