"""Image files of every kind, each with the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image, PngImagePlugin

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


def tiff(pixels, photometric):
    """An uncompressed 16-bit TIFF."""
    height, width, channels = np.atleast_3d(pixels).shape
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: photometric, 273: 8, 277: channels, 279: pixels.size * 2}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + pixels.size * 2) + pixels.astype("<u2").tobytes()
    return start + struct.pack("<H", len(tags)) + entries + bytes(4)


def heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return file.getvalue()


def profile(curve):
    """An RGB profile with this curve, whose red and blue are sRGB's blue and red."""
    colours = {b"bXYZ": (0.43607, 0.22249, 0.01392), b"gXYZ": (0.38515, 0.71687, 0.09708)}
    colours |= {b"rXYZ": (0.14307, 0.06061, 0.71410), b"wtpt": (0.9642, 1, 0.8249)}
    tags = {name: b"XYZ \0\0\0\0" + fixed(*values) for name, values in colours.items()}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    table, body = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(">I", 128 + len(table + body)) + bytes(4) + b"\4\0\0\0mntrRGB XYZ " + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + table + body


def fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 2**16) for value in values))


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
    for name, options in {"": {}, " progressive": {"progressive": True}}.items():
        files[f"JPEG{name} without its end"] = encode(scene, "JPEG", **options, **best["JPEG"])[:-2], scene
    turned, xmp = scene.transpose(STORED[6]), b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    for kind in ("JPEG", "WEBP"):
        files[f"{kind} XMP"] = encode(turned, kind, xmp=xmp, **best[kind]), scene
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>")
    files["PNG XMP"] = encode(turned, "PNG", pnginfo=text), scene
    files["TIFF XMP"] = encode(turned, "TIFF", tiffinfo={700: xmp}), scene
    (exif := Image.Exif())[0x0112] = 6
    files["TIFF grey orientation 6"] = encode(turned.convert("L"), "TIFF", exif=exif), grey
    files["TIFF WhiteIsZero"] = tiff(65535 - np.asarray(grey, "uint16") * 257, 0), grey
    files["TIFF 16-bit colour"] = tiff(rgb.astype("uint16") * 257, 2), scene
    files["HEIC lossy"] = heic(scene), scene
    files["HEIC lossy orientation 6"] = heic(turned, exif=exif.tobytes()), scene
    files["AVIF lossy"] = encode(scene, "AVIF", quality=100, subsampling="4:4:4"), scene
    files["AVIF lossy orientation 6"] = encode(turned, "AVIF", quality=100, subsampling="4:4:4", exif=exif), scene

    light = (rgb[..., ::-1] / 255) ** 2
    shown = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    curves = {
        "JPEG": b"para" + bytes(4) + b"\0\3\0\0" + fixed(2, 1, 0, 0, 0),
        "PNG": b"curv" + struct.pack(">IIH", 0, 1, 512),
        "WEBP": b"curv" + struct.pack(">II", 0, 1024) + (np.linspace(0, 1, 1024) ** 2 * 65535).astype(">u2").tobytes(),
    }
    for kind, curve in curves.items():
        content = encode(scene, kind, icc_profile=profile(curve), **best.get(kind, {}))
        files[f"{kind} profile"] = content, Image.fromarray(np.round(255 * shown).astype("uint8"))
    files["HEIC lossy profile"] = heic(scene, icc_profile=profile(curves["JPEG"])), files["JPEG profile"][1]
    files["PNG damaged profile"] = encode(scene, "PNG", icc_profile=profile(curves["PNG"])[:150]), scene
    return {name: (content, np.asarray(image.convert("RGB"))) for name, (content, image) in files.items()}


SAMPLES = samples()
