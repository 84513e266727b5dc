"""One training step of a method, ours against the baseline."""

from collections.abc import Callable
from functools import cache
from itertools import count

import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baseline
from benchmarks.timing import Result, Work, compare, process_peak_gb, seconds
from mdsdi.data.transforms import Preprocessing
from mdsdi.evaluation.saved_model import ModelCard, build_method
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Execution
from mdsdi.models.convnet import convnet
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.runs import RunSpec

CLASSES = 10


def _spec(method: str, network: str) -> RunSpec:
    config = parse_config({"resnet": {"weights": "none"}})  # values do not change the time
    return Planner(config, method).spec("rotated_mnist" if network == "convnet" else "pacs", None, 0)


def _batch(spec: RunSpec, sources: int, each: int, device: str) -> Batch:
    side = spec.backbone.image_size
    images = torch.rand(sources * each, 3, side, side, device=device)
    return Batch(images, torch.randint(CLASSES, (len(images),), device=device), sources)


def _repeating(update: Callable[[int], object], method: str, device: str) -> Work:
    """DANN's two kinds of step alternate, so its work is one of each."""
    steps = count()

    def work() -> None:
        for _ in range(2 if method.endswith("dann") else 1):
            update(next(steps))
        if device == "cuda":
            torch.cuda.synchronize()

    return work


def ours(method: str, network: str, sources: int, each: int, device: str, save_memory: bool = False) -> Work:
    spec = _spec(method, network)
    card = ModelCard(spec, [""] * CLASSES, [""] * sources, Preprocessing(spec.backbone.image_size, (0,) * 3, (1,) * 3))
    model = build_method(card, None, Execution(save_memory=save_memory), pretrained=False).to(device)
    batch = _batch(spec, sources, each, device)
    return _repeating(lambda step: model.update(batch, step), method, device)


def plain(method: str, network: str, sources: int, each: int, device: str) -> Work:
    spec = _spec(method, network)

    def make(channels: int) -> nn.Module:
        if network == "convnet":
            return convnet(channels, 64)[0].to(device)
        resnet = torchvision.models.resnet50().eval()
        resnet.fc = nn.Dropout(spec.backbone.dropout)
        return resnet.to(device)

    with torch.device(device):
        width = 128 if network == "convnet" else 2048
        model = baseline.METHODS[method](make, width, CLASSES, sources, spec.backbone.lr, spec.settings)
    batch = _batch(spec, sources, each, device)
    domains = list(zip(batch.images.chunk(sources), batch.labels.chunk(sources), strict=True))
    return _repeating(lambda step: model.update(domains, step), method, device)


@cache
def matmul_rate(device: str) -> float:
    """The best FLOPs a second of a float32 matrix product."""
    matrix = torch.rand(*[1536 if device == "cpu" else 8192] * 2, device=device)
    return 2 * len(matrix) ** 3 / min(seconds(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(8))


def necessary_flops(method: str, network: str, sources: int, each: int) -> float:
    """The convolutions and matrix products of our form of the step, counted on two rows a source and scaled."""
    work = ours(method, network, sources, 2, "cpu")
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() * each / 2


def step(method: str, network: str, sources: int, each: int, rounds: int, device: str) -> Result:
    shape = (method, network, sources, each)
    result = compare(lambda: plain(*shape, device), lambda: ours(*shape, device), rounds)
    floor = necessary_flops(*shape) / matmul_rate(device)
    return result | {
        "roofline_seconds": round(floor, 4),
        "share_of_roofline": round(floor / result["ours"]["seconds"]["median"], 2),
    }


def memory_setting(device: str) -> Result:
    """The whole process's peak, imports included."""
    ours("mdsdi", "resnet50", 3, 32, device, save_memory=True)()
    on_gpu = {"gpu_peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)} if device == "cuda" else {}
    return {"process_peak_gb": round(process_peak_gb(), 2), **on_gpu}
