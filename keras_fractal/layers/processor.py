"""What this machine's CPU can compute."""

import functools
from pathlib import Path


@functools.cache
def has_bfloat16() -> bool:
    """Whether it has instructions for products in bfloat16."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())
