import pytest
import torch
from torch import nn

from mdsdi.errors import UserError
from mdsdi.models.backbone import Backbone, Execution
from mdsdi.models.convnet import convnet
from mdsdi.models.kernels import fused


def network(channels=3, width=32, dtype=torch.float64):
    torch.manual_seed(0)
    stages = convnet(channels, width)[0].to(dtype)
    for weight in stages.parameters():  # a fresh norm's ones and zeros would hide a misplaced gain
        weight.data += 0.3 * torch.randn_like(weight) * (weight.dim() == 1)
    return stages


def features_and_gradients(run, stages, images):
    features = run(images)
    pull = torch.randn(features.shape, dtype=features.dtype, generator=torch.Generator().manual_seed(1))
    return [features, *torch.autograd.grad((features * pull).sum(), list(stages.parameters()))]


def assert_agrees_with_torch(stages, images):
    ours = features_and_gradients(lambda rows: fused.features(stages, rows), stages, images)
    torch.testing.assert_close(ours, features_and_gradients(stages, stages, images), rtol=1e-9, atol=1e-10)
    with torch.no_grad():
        assert torch.equal(fused.features(stages, images), ours[0])


@pytest.fixture
def fresh_builds():
    fused._library.cache_clear()
    yield
    fused._library.cache_clear()


@pytest.mark.parametrize(("channels", "width", "rows"), [(1, 64, 1), (2, 96, 2), (4, 128, 3), (3, 32, 33)])
def test_both_passes_agree_with_torch(channels, width, rows):
    stages = network(channels, width)
    images = torch.rand(rows, channels, 28, 28, dtype=torch.float64)
    assert fused.fits(stages, images)
    assert_agrees_with_torch(stages, images)


def test_threads_share_the_parts(monkeypatch):
    monkeypatch.setattr(fused, "ROWS", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_agrees_with_torch(network(), torch.rand(9, 3, 28, 28, dtype=torch.float64))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="x86 targets")
@pytest.mark.parametrize("target", ["haswell", "x86-64"])
def test_narrower_vectors_agree_too(monkeypatch, fresh_builds, target):
    monkeypatch.setattr(fused, "FLAGS", fused.FLAGS.replace("native", target))
    assert_agrees_with_torch(network(), torch.rand(3, 3, 28, 28, dtype=torch.float64))


def test_float32_differs_by_rounding_and_a_nan_stays_in_its_row():
    stages, images = network(dtype=torch.float32), torch.rand(4, 3, 28, 28)
    torch.testing.assert_close(fused.features(stages, images), stages(images), rtol=0, atol=1e-4)
    images[1, 0, 5, 5] = torch.nan
    assert fused.features(stages, images).isnan().any(1).tolist() == [False, True, False, False]


def test_any_other_network_or_input_is_left_to_torch():
    images = torch.rand(2, 3, 28, 28, dtype=torch.float64)
    other_activation, other_groups, other_stride = network(), network(), network()
    other_activation[2][1], other_groups[3][2].num_groups, other_stride[1][0].stride = nn.GELU(), 4, (1, 1)
    for stages in (other_activation, other_groups, other_stride, network(width=8), network(1), network().float()):
        assert not fused.fits(stages, images)
    for rows in (images[:0], images[:, :, :14, :14], images.flatten(1), images.clone().requires_grad_()):
        assert not fused.fits(network(), rows)


def test_a_backbone_builds_only_when_asked_and_names_a_missing_compiler(monkeypatch, fresh_builds):
    monkeypatch.setenv("CC", "no-such-cc")
    images = torch.rand(2, 3, 28, 28)
    assert Backbone(*convnet(3, 32))(images).shape == (2, 64)
    with pytest.raises(UserError, match=r"(?s)`no-such-cc` failed.*compute\.compile: false"):
        Backbone(*convnet(3, 32), execution=Execution(compile=True))(images)
