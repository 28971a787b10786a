"""Image files of every kind, each with the pixels that a viewer shows."""

import struct
import zlib

import numpy as np
from PIL import Image

from tests.helpers import encode, photo

# What a camera stores for each orientation of an upright scene.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def png(width, height, depth, colour, rows=b""):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0),
        b"IDAT": zlib.compress(rows),
        b"IEND": b"",
    }
    parts = [struct.pack(">I", len(v)) + k + v + struct.pack(">I", zlib.crc32(k + v)) for k, v in chunks.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def samples():
    """Maps a name to a file's content and its RGB pixels."""
    scene = photo(30, 41)
    rgb, grey, palette = np.asarray(scene), scene.convert("L"), scene.quantize(16)
    best = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}
    files = {}
    for kind in ("JPEG", "PNG", "BMP", "WEBP", "TIFF"):
        files[kind] = encode(scene, kind, **best.get(kind, {})), scene
        files[f"{kind} grey"] = encode(grey, kind, **best.get(kind, {})), grey
    for kind in ("PNG", "BMP", "GIF", "TIFF"):
        files[f"{kind} palette"] = encode(palette, kind), palette
        files[f"{kind} 1-bit"] = encode(scene.convert("1"), kind), scene.convert("1")
    for kind in ("JPEG", "TIFF"):
        files[f"{kind} CMYK"] = encode(scene.convert("CMYK"), kind, **best.get(kind, {})), scene
    files["JPEG progressive"] = encode(scene, "JPEG", progressive=True, quality=95), scene
    files["WEBP lossy"] = encode(scene, "WEBP", quality=100), scene
    files["BMP 32-bit"] = encode(scene.convert("RGBA"), "BMP"), scene

    veiled = scene.convert("RGBA")
    veiled.putalpha(photo(30, 41, 1).convert("L"))
    white = Image.new("RGBA", scene.size, "white")
    for kind in ("PNG", "WEBP", "TIFF"):
        files[f"{kind} alpha"] = encode(veiled, kind, **best.get(kind, {})), Image.alpha_composite(white, veiled)
    files["PNG grey alpha"] = (
        encode(veiled.convert("LA"), "PNG"),
        Image.alpha_composite(white, veiled.convert("LA").convert("RGBA")),
    )
    holed = Image.fromarray(np.where(np.asarray(palette)[..., None] == 3, 255, palette.convert("RGB")).astype("uint8"))
    for kind in ("PNG", "GIF"):
        files[f"{kind} transparent colour"] = encode(palette, kind, transparency=3), holed
    for kind in ("GIF", "WEBP"):
        more = {"save_all": True, "append_images": [photo(30, 41, 2)], "lossless": True}
        files[f"{kind} animation"] = encode(palette, kind, **more), palette

    for kind in ("PNG", "TIFF"):
        files[f"{kind} 16-bit grey"] = encode(Image.fromarray(np.asarray(grey).astype("uint16") * 257), kind), grey
    rows = b"".join(b"\0" + (row.astype("uint16") * 257).astype(">u2").tobytes() for row in rgb)
    files["PNG 16-bit colour"] = png(41, 30, 16, 2, rows), scene

    for kind in ("JPEG", "PNG", "WEBP", "TIFF"):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif.endian = "<>"[orientation % 2]
            exif.update({0x010F: "A maker", 0x0112: orientation})
            stored = scene.transpose(STORED[orientation]) if orientation > 1 else scene
            files[f"{kind} orientation {orientation}"] = encode(stored, kind, exif=exif, **best.get(kind, {})), scene
    files["JPEG damaged EXIF"] = encode(scene, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff", **best["JPEG"]), scene
    return {name: (content, np.asarray(image.convert("RGB"))) for name, (content, image) in files.items()}


SAMPLES = samples()
