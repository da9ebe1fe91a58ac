"""The normalized image that an engine receives for each input format."""

import random
import struct
import zlib
from io import BytesIO

import pytest
from PIL import ExifTags, Image

from tailrace.errors import RequestError
from tailrace.models.images.decoder import decode_image
from tests.images.fixtures import encode_image, make_image

MAX_PIXELS = 10**6
RED = Image.new("RGB", (40, 20), "red")


def decode_and_verify(data, **options):
    media = decode_image(data, MAX_PIXELS, **options)
    image = Image.open(BytesIO(media.data))
    assert (image.mode, image.size, image.get_format_mimetype()) == ("RGB", media.size, media.media_type)
    assert image.format in ("PNG", "JPEG")
    return image


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_normalized_image_is_not_reencoded(format):
    assert decode_image(data := encode_image(RED, format), MAX_PIXELS).data == data


@pytest.mark.parametrize(("format", "mode"), [("WEBP", "RGB"), ("GIF", "P"), ("BMP", "RGB"), ("JPEG", "CMYK")])
def test_other_formats_are_converted_to_png_or_jpeg(format, mode):
    assert decode_and_verify(encode_image(RED.convert(mode), format)).getpixel((5, 5)) == pytest.approx(
        (255, 0, 0), abs=4
    )


def test_exif_rotation_is_applied():
    image, exif = RED.copy(), Image.Exif()
    image.paste("blue", (0, 0, 20, 20))
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    upright = decode_and_verify(encode_image(image, "JPEG", exif=exif))
    assert upright.size == (20, 40)
    assert upright.getpixel((10, 5)) == pytest.approx((0, 0, 255), abs=8)
    assert not upright.getexif()


@pytest.mark.parametrize(
    "data", [encode_image(Image.new("RGBA", (8, 8))), encode_image(Image.new("RGB", (8, 8)), transparency=(0, 0, 0))]
)
def test_transparency_is_composited_on_white(data):
    assert decode_and_verify(data).getpixel((0, 0)) == (255, 255, 255)


def test_16_bit_values_are_scaled():
    assert decode_and_verify(encode_image(Image.new("I;16", (8, 8), 2**15))).getpixel((0, 0)) == (128, 128, 128)


def test_low_detail_never_upscales():
    assert decode_and_verify(make_image("red", (1024, 512)), low_detail=True).size == (512, 256)
    assert decode_and_verify(make_image("red"), low_detail=True).size == (64, 64)


@pytest.mark.parametrize("side", [1001, 60_000])
def test_pixel_limit_is_checked_from_header(side):
    small = make_image("red")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(RequestError, match="more than 1,000,000 pixels"):
        decode_image(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], MAX_PIXELS)


@pytest.mark.parametrize("data", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0", encode_image(RED, "TIFF")])
def test_unsupported_format_is_rejected(data):
    with pytest.raises(RequestError, match="not a PNG"):
        decode_image(data, MAX_PIXELS)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_truncated_file_is_rejected(format):
    data = encode_image(Image.frombytes("RGB", (32, 32), random.Random(0).randbytes(3072)), format)
    with pytest.raises(RequestError, match="corrupt"):
        decode_image(data[: len(data) // 2], MAX_PIXELS)
