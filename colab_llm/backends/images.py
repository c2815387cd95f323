"""An image as a client sends it, checked and made upright, opaque and small enough for a model."""

import base64
import hashlib
import io
import math
import re
from urllib.parse import unquote

import PIL.Image
from PIL import ExifTags, GifImagePlugin, ImageOps, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from colab_llm.errors import RequestError
from colab_llm.generation import Image, Media

MOST_IMAGES = 32  # in one request
MOST_BYTES = 32 * 2**20
MOST_PIXELS = 40_000_000
MOST_JPEG_PIXELS = 256_000_000  # a baseline JPEG can be decoded straight to a smaller size
KEPT_PIXELS = 2048 * 2048  # a larger image is scaled down to this many

# Pillow has one limit for the whole process, and a phone's 200 megapixels are past it.
if PIL.Image.MAX_IMAGE_PIXELS:
    PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS, MOST_JPEG_PIXELS)

# By a file's first bytes. PIL.Image.open cannot tell a damaged file from another format.
_READERS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_URL = re.compile(r"[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/")


def read_image(media: Media) -> Image:
    """Raises RequestError. It takes a while, so call it on a thread."""
    try:
        data = _bytes_of(media.source)
        with _opened(data) as file:
            return _prepared(file, data)
    except RequestError as error:
        fault = str(error)
    except PIL.Image.DecompressionBombError:
        fault = f"The image has over {MOST_JPEG_PIXELS // 10**6} million pixels. Scale it down."
    except Exception:  # Pillow's readers raise many kinds
        fault = "The image is damaged or cut short. Send the whole file again."
    raise RequestError(f"{media.param}: {fault}", media.param)


def _bytes_of(source: str) -> bytes:
    source = source.strip()
    if source[:5].lower() == "data:":
        source = source.partition(",")[2]
    elif _URL.match(source):
        raise RequestError(
            "This server fetches no URL. Send the image itself, as data:image/png;base64,..."
        )
    if not source:
        raise RequestError("The image has no data. Send it as data:image/png;base64,...")
    if (len(source) - source.count("\n") - source.count("\r")) // 4 * 3 > MOST_BYTES + 2:
        raise RequestError(f"The image is over {MOST_BYTES >> 20} MB. Send a smaller file.")
    try:
        return base64.b64decode(unquote(source).translate(_URL_SAFE) + "==")
    except ValueError:
        raise RequestError("The image is not valid base64. Encode the file again.") from None


def _opened(data: bytes) -> ImageFile:
    """Reads only the header."""
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        raise RequestError(
            "The image is in HEIC, which this server cannot read. Export it as JPEG, or on an "
            "iPhone choose Settings > Camera > Formats > Most Compatible."
        )
    reader = next((each for start, each in _READERS.items() if data.startswith(start)), None)
    if reader is None:
        raise RequestError("The data is not a JPEG, PNG, WebP or GIF image. Send one of those.")
    file = reader(io.BytesIO(data))
    is_baseline = file.format == "JPEG" and not file.info.get("progressive")
    if file.width * file.height > (most := MOST_JPEG_PIXELS if is_baseline else MOST_PIXELS):
        raise RequestError(
            f"The image has {file.width} x {file.height} pixels, and the limit for its format is "
            f"{most // 10**6} million. Scale it down."
        )
    return file


def _prepared(file: ImageFile, data: bytes) -> Image:
    """A JPEG or PNG that needs no change keeps its bytes."""
    scale = min(1, math.sqrt(KEPT_PIXELS / (file.width * file.height)))
    size = max(1, int(file.width * scale)), max(1, int(file.height * scale))
    file.draft(None, size)
    file.load()
    orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    is_plain = file.mode == "RGB" and not file.has_transparency_data
    kind = "jpeg" if file.format == "JPEG" else "png"
    if scale < 1 or orientation != 1 or not (is_plain and file.format in ("JPEG", "PNG")):
        picture = _opaque(file).resize(size, reducing_gap=2)
        picture.info.clear()  # the rest of the EXIF may be damaged, and no model needs it
        picture.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(picture, in_place=True)
        picture.save(saved := io.BytesIO(), kind, quality=95, compress_level=1)
        data = saved.getvalue()
    return Image(data, f"image/{kind}", hashlib.sha256(data).digest())


def _opaque(picture: PIL.Image.Image) -> PIL.Image.Image:
    """In RGB, on white: dark text on a transparent ground would be lost on black."""
    if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip
        picture = picture.point(lambda value: value / 256)
    elif picture.has_transparency_data:
        rgba = picture.convert("RGBA")
        picture = PIL.Image.new("RGB", picture.size, "white")
        picture.paste(rgba, mask=rgba)
    return picture if picture.mode == "RGB" else picture.convert("RGB")
