"""Segmentation networks. They need the extra `cubemap[deep]`; this module does not."""

from importlib.util import find_spec

from cubemap.errors import CubemapError

LIBRARIES = ("torch", "torchvision", "timm", "segmentation_models_pytorch", "safetensors")


def check_installed() -> None:
    """Say what to install, without paying for an import of torch."""
    if absent := [name for name in LIBRARIES if find_spec(name) is None]:
        raise CubemapError(
            f"A network needs libraries that are not installed: {', '.join(absent)}. "
            "They are the extra cubemap[deep]: run pip install '.[deep]' in cubemap's checkout, "
            "or use model: {kind: forest}."
        )
