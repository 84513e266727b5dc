"""From a run's description of its backbone to a function that makes one."""

from collections.abc import Callable
from dataclasses import replace

from mdsdi.models.backbone import Backbone, Execution
from mdsdi.models.convnet import convnet
from mdsdi.models.weights import pretrained_state
from mdsdi.spec.backbone_config import TIMM_PREFIX
from mdsdi.spec.runs import BackboneSpec

# Below this, a group has too few channels for channels-last GroupNorm to vectorise, and it is slower.
CHANNELS_LAST_FROM_WIDTH = 32
# The allocator reuses blocks of this many values. Larger ones it maps afresh, and pays for every page.
CPU_ACTIVATIONS = 32 * 64 * 28 * 28


def backbone_maker(spec: BackboneSpec, execution: Execution, pretrained: bool = True) -> Callable[[int], Backbone]:
    """`pretrained=False` skips the download, for a model whose own weights are about to be loaded."""

    def make(channels: int) -> Backbone:
        if spec.width:
            rows = max(1, CPU_ACTIVATIONS // (spec.width * spec.image_size**2))
            tuned = replace(execution, channels_last=spec.width >= CHANNELS_LAST_FROM_WIDTH, cpu_rows=rows)
            return Backbone(*convnet(channels, spec.width), spec.dropout, tuned)
        from mdsdi.models import resnet  # torchvision is slow to import, and digits never need it

        state = pretrained_state(spec) if pretrained else None
        if spec.arch.startswith(TIMM_PREFIX):
            stages, width = resnet.timm_model(spec.arch.removeprefix(TIMM_PREFIX), channels, spec.image_size, state)
        else:
            stages, width = resnet.resnet(spec.arch, channels, state)
        return Backbone(stages, width, spec.dropout, execution)

    return make
