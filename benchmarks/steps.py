"""One training step of a method, ours against the baseline."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count

import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baseline
from benchmarks.timing import Result, Work, compare_apart, process_peak_gb, seconds
from mdsdi.data.transforms import Preprocessing
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Execution
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.runs import RunSpec
from mdsdi.training.saved_model import ModelCard, build_method
from mdsdi.util.machine import keep_freed_memory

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


def ours(method: str, network: str, sources: int, each: int, device: str, execution: Execution | None = None) -> Work:
    keep_freed_memory()
    spec = _spec(method, network)
    card = ModelCard(spec, [""] * CLASSES, [""] * sources, Preprocessing(spec.backbone.image_size, (0,) * 3, (1,) * 3))
    model = build_method(card, None, execution or Execution(), pretrained=False).to(device)
    batch = _batch(spec, sources, each, device)
    return _repeating(lambda step: model.update(batch, step), method, device)


def plain(method: str, network: str, sources: int, each: int, device: str) -> Work:
    spec = _spec(method, network)

    def make(channels: int) -> nn.Module:
        if network == "convnet":
            return baseline.convnet(channels).to(device)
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
def best_rate(device: str, dtype: torch.dtype) -> float:
    """The most FLOPs a second that any of a few well-shaped matrix products and convolutions reaches."""
    matrix = torch.rand(*[1536 if device == "cpu" else 8192] * 2, device=device, dtype=dtype)
    works: list[Callable[[], torch.Tensor]] = [lambda: matrix @ matrix]
    for channels, side in ((128, 14), (256, 14), (64, 56)):
        layer = nn.Conv2d(channels, channels, 3, padding=1, device=device, dtype=dtype).requires_grad_(False)
        maps = torch.rand(16 if device == "cpu" else 256, channels, side, side, device=device, dtype=dtype)
        works.append(partial(layer, maps.to(memory_format=torch.channels_last)))
    return max(_flops(work) / min(seconds(lambda: work().sum().item()) for _ in range(10)) for work in works)  # noqa: B023


def _flops(work: Work) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def executed_flops(method: str, network: str, sources: int, each: int, execution: Execution) -> float:
    """The convolutions and matrix products of our step, counted on a few rows a source and scaled."""
    rows = 32 if network == "convnet" else 2  # Winograd's method transforms the weights for every 32 rows
    return _flops(ours(method, network, sources, rows, "cpu", execution)) * each / rows


def step(method: str, network: str, sources: int, each: int, rounds: int, device: str, execution: Execution) -> Result:
    shape = (method, network, sources, each)
    result = compare_apart(partial(plain, *shape, device), partial(ours, *shape, device, execution), rounds)
    if device != "cpu" or execution.compile:  # the count is of the CPU's eager kernels
        return result
    limit = executed_flops(*shape, execution) / best_rate(device, torch.bfloat16 if execution.bf16 else torch.float32)
    return result | {
        "limit_seconds": round(limit, 4),
        "share_of_limit": round(limit / result["ours"]["seconds"]["median"], 2),
    }


def memory_setting(device: str) -> Result:
    """The whole process's peak, imports included."""
    ours("mdsdi", "resnet50", 3, 32, device, Execution(save_memory=True))()
    on_gpu = {"gpu_peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)} if device == "cuda" else {}
    return {"process_peak_gb": round(process_peak_gb(), 2), **on_gpu}
