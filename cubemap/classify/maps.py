"""A map as the stages hand it on."""

from dataclasses import dataclass

from cubemap.cube.layers import Layer, Versions


@dataclass(frozen=True, kw_only=True)
class ClassMap:
    """Two uint8 layers, both `NO_CLASS` where unmapped: an index into `names`, and a percentage."""

    names: tuple[str, ...]
    classes: Layer
    confidence: Layer
    versions: Versions
