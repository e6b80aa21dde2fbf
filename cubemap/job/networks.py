"""Settings of the segmentation networks."""

from typing import Literal, get_args

from cubemap.job.fields import Section

NetworkKind = Literal["unet", "unet-dfh", "es-net", "cascade-deeplab"]
NETWORK_KINDS = get_args(NetworkKind)


class NetworkSettings(Section):
    kind: NetworkKind
