"""The baseline: each method as the released code carries it out, in eager, contiguous float32.

It has the released procedure's repeated work, and nothing slower than that requires: Adam is torch's default,
and no value is read back within a step. A test holds it to the same updates as the product.
"""

import copy
from collections.abc import Callable, Iterable
from itertools import combinations
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mdsdi.methods.shared import draws
from mdsdi.models.heads import mlp, reverse_gradient

Domains = list[tuple[Tensor, Tensor]]


def convnet(channels: int, width: int = 64) -> nn.Sequential:
    """With torch's own convolutions."""
    layers: list[nn.Module] = []
    for index, outputs in enumerate([width, 2 * width, 2 * width, 2 * width]):
        convolution = nn.Conv2d(channels, channels := outputs, 3, 2 if index == 1 else 1, padding=1)
        layers += [convolution, nn.ReLU(), nn.GroupNorm(gcd(8, width), outputs)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def pooled(domains: Domains) -> tuple[Tensor, Tensor]:
    return torch.cat([images for images, _ in domains]), torch.cat([labels for _, labels in domains])


def domain_labels(domains: Domains) -> Tensor:
    return torch.cat([torch.full_like(labels, index) for index, (_, labels) in enumerate(domains)])


def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


class ERM(nn.Module):
    """`make(channels)` gives a backbone of `width` features. `settings` are the method's, by their keys."""

    def __init__(
        self,
        make: Callable[[int], nn.Module],
        width: int,
        classes: int,
        sources: int,
        lr: float,
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self.make = make
        self.width = width
        self.classes = classes
        self.sources = sources
        self.lr = lr
        self.settings = settings
        self.build()
        self.optimizer = self.adam(self.parameters())

    def adam(self, weights: Iterable[Tensor], **options: Any) -> torch.optim.Adam:
        return torch.optim.Adam(weights, self.lr, **options)

    def build(self) -> None:
        self.backbone = self.make(3)
        self.classifier = nn.Linear(self.width, self.classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.backbone(images))

    def loss(self, domains: Domains, step: int) -> Tensor:
        images, labels = pooled(domains)
        return cross_entropy(self(images), labels)

    def update(self, domains: Domains, step: int) -> None:
        descend(self.loss(domains, step), self.optimizer)


class VREx(ERM):
    def penalty(self, logits: tuple[Tensor, ...], risks: Tensor, domains: Domains) -> Tensor:
        return ((risks - risks.mean()) ** 2).mean()

    def loss(self, domains: Domains, step: int) -> Tensor:
        if step == self.settings["warmup"]:
            self.optimizer.state.clear()
        logits = self(pooled(domains)[0]).chunk(len(domains))
        risks = torch.stack([cross_entropy(part, labels) for part, (_, labels) in zip(logits, domains, strict=True)])
        weight = self.settings["lambda"] if step >= self.settings["warmup"] else 1
        return risks.mean() + weight * self.penalty(logits, risks, domains)


class IRM(VREx):
    def penalty(self, logits: tuple[Tensor, ...], risks: Tensor, domains: Domains) -> Tensor:
        def slope(part: Tensor, labels: Tensor) -> Tensor:
            scale = part.new_ones(()).requires_grad_()
            return torch.autograd.grad(cross_entropy(part * scale, labels), scale, create_graph=True)[0]

        pairs = zip(logits, domains, strict=True)
        return torch.stack([slope(z[::2], y[::2]) * slope(z[1::2], y[1::2]) for z, (_, y) in pairs]).mean()


class GroupDRO(ERM):
    q: Tensor | float = 1.0

    def loss(self, domains: Domains, step: int) -> Tensor:
        risks = torch.stack([cross_entropy(self(images), labels) for images, labels in domains])
        q = self.q * (self.settings["eta"] * risks.detach()).exp()
        self.q = q / q.sum()
        return (self.q * risks).sum()


class Mixup(ERM):
    def loss(self, domains: Domains, step: int) -> Tensor:
        losses = []
        for i, j in draws.ring(len(domains)):
            share = draws.beta(self.settings["alpha"])
            logits = self(share * domains[i][0] + (1 - share) * domains[j][0])
            losses.append(
                share * cross_entropy(logits, domains[i][1]) + (1 - share) * cross_entropy(logits, domains[j][1])
            )
        return torch.stack(losses).mean()


def add_gradients(weights: Iterable[Tensor], gradients: Iterable[Tensor | None], scale: float) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        assert gradient is not None
        weight.grad = gradient * scale if weight.grad is None else weight.grad.add_(gradient, alpha=scale)


class MLDG(ERM):
    def update(self, domains: Domains, step: int) -> None:
        self.optimizer.zero_grad()
        for i, j in draws.ring(len(domains)):
            inner = copy.deepcopy(nn.Sequential(self.backbone, self.classifier))
            descend(cross_entropy(inner(domains[i][0]), domains[i][1]), self.adam(inner.parameters()))
            add_gradients(self.parameters(), (weight.grad for weight in inner.parameters()), 1 / len(domains))
            second = torch.autograd.grad(cross_entropy(inner(domains[j][0]), domains[j][1]), list(inner.parameters()))
            add_gradients(self.parameters(), second, self.settings["beta"] / len(domains))
        self.optimizer.step()


class CORAL(ERM):
    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return ((x.mean(0) - y.mean(0)) ** 2).mean() + ((x.T.cov() - y.T.cov()) ** 2).mean()

    def loss(self, domains: Domains, step: int) -> Tensor:
        features = [self.backbone(images) for images, _ in domains]
        risks = [cross_entropy(self.classifier(z), labels) for z, (_, labels) in zip(features, domains, strict=True)]
        distances = [self.distance(x, y) for x, y in combinations(features, 2)]
        return torch.stack(risks).mean() + self.settings["gamma"] * torch.stack(distances).mean()


class MMD(CORAL):
    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        def kernel(a: Tensor, b: Tensor) -> Tensor:
            squared = ((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T).clamp_min(0)
            return torch.stack([(-(10.0**power) * squared).exp() for power in range(-3, 4)]).sum(0).mean()

        return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


class DANN(ERM):
    conditional = False

    def build(self) -> None:
        super().build()
        hidden = [self.settings["width"]] * (self.settings["depth"] - 1)
        self.discriminator = mlp([self.width, *hidden, self.sources])
        critic: list[Tensor] = list(self.discriminator.parameters())
        if self.conditional:
            self.class_embedding = nn.Embedding(self.classes, self.width)
            critic.append(self.class_embedding.weight)
        self.critic_adam = self.adam(critic, betas=(0.5, 0.9))
        self.main_adam = self.adam([*self.backbone.parameters(), *self.classifier.parameters()], betas=(0.5, 0.9))

    def update(self, domains: Domains, step: int) -> None:
        images, labels = pooled(domains)
        features = self.backbone(images)
        inputs = features + self.class_embedding(labels) if self.conditional else features
        rows = cross_entropy(self.discriminator(inputs), domain_labels(domains), reduction="none")
        loss = (rows / (self.classes * labels.bincount()[labels])).sum() if self.conditional else rows.mean()
        if step % 2:
            descend(loss, self.critic_adam)
        else:
            descend(cross_entropy(self.classifier(features), labels) - self.settings["lambda"] * loss, self.main_adam)


class CDANN(DANN):
    conditional = True


class MTL(ERM):
    def build(self) -> None:
        self.backbone = self.make(3)
        self.classifier = nn.Linear(2 * self.width, self.classes)
        self.stored: list[Tensor | float] = [0.0] * self.sources

    def loss(self, domains: Domains, step: int) -> Tensor:
        losses = []
        ema = self.settings["ema"]
        for index, (images, labels) in enumerate(domains):
            features = self.backbone(images)
            embedding = ema * features.mean(0) + (1 - ema) * self.stored[index]
            self.stored[index] = embedding.detach()
            losses.append(
                cross_entropy(self.classifier(torch.cat([features, embedding.expand_as(features)], 1)), labels)
            )
        return torch.stack(losses).sum()


class SagNet(ERM):
    def build(self) -> None:
        super().build()
        self.style_classifier = nn.Linear(self.width, self.classes)
        self.adams = [self.adam(part.parameters()) for part in self.children()]

    def randomised(self, images: Tensor, what: str) -> Tensor:
        features = self.backbone(images)
        mean = features.mean(1, keepdim=True)
        variance = features.var(1, keepdim=True)
        content = (features - mean) / (variance + 1e-5).sqrt()
        partner = draws.permutation(len(images))
        if what == "content":
            return content[partner].detach() * (variance + 1e-5).sqrt() + mean
        own = draws.uniform(len(images)).to(features)[:, None]
        variance, mean = (own * statistic + (1 - own) * statistic[partner] for statistic in (variance, mean))
        return content * (variance + 1e-5).sqrt() + mean

    def update(self, domains: Domains, step: int) -> None:
        images, labels = pooled(domains)
        backbone, classifier, style = self.adams
        descend(cross_entropy(self.classifier(self.randomised(images, "style")), labels), backbone, classifier)
        descend(cross_entropy(self.style_classifier(self.randomised(images, "content")), labels), style)
        confusion = -self.style_classifier(self.randomised(images, "content")).log_softmax(1).mean()
        descend(self.settings["adversary_weight"] * confusion, backbone)


class ARM(ERM):
    def build(self) -> None:
        self.backbone = self.make(4)
        self.classifier = nn.Linear(self.width, self.classes)
        blocks = [
            (nn.Conv2d(inputs, 64, 5, padding=2, bias=False), nn.BatchNorm2d(64), nn.ReLU()) for inputs in (3, 64)
        ]
        self.context = nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(64, 1, 5, padding=2))

    def loss(self, domains: Domains, step: int) -> Tensor:
        images, labels = pooled(domains)
        contexts = self.context(images).unflatten(0, (len(domains), -1)).mean(1)
        return cross_entropy(self(torch.cat([images, contexts.repeat_interleave(len(domains[0][0]), 0)], 1)), labels)


class RSC(ERM):
    def loss(self, domains: Domains, step: int) -> Tensor:
        images, labels = pooled(domains)
        features = self.backbone(images)
        logits = self.classifier(features)
        slopes = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), features, retain_graph=True)[0]
        kept = slopes < slopes.quantile(1 - self.settings["feature_drop"], 1, keepdim=True)
        change = (logits.softmax(1) - self.classifier(features * kept).softmax(1)).gather(1, labels[:, None]).detach()
        spared = change < change.quantile(1 - self.settings["batch_drop"])
        return cross_entropy(self.classifier(features * (kept | spared)), labels)


class MDSDI(ERM):
    def build(self) -> None:
        self.Q = self.make(3)
        self.R = self.make(3)
        self.F = nn.Linear(2 * self.width, self.classes)
        self.D_I = mlp([self.width] * 3 + [self.sources])
        self.D_S = nn.Linear(self.width, self.sources)
        self.meta_adam = self.adam([*self.R.parameters(), *self.F.parameters()])

    def loss(self, domains: Domains, step: int) -> Tensor:
        images, labels = pooled(domains)
        sources = domain_labels(domains)
        weights = self.settings
        z_i = self.Q(images)
        z_s = self.R(images)
        outer_products = torch.bmm((z_i - z_i.mean(0))[:, :, None], (z_s - z_s.mean(0))[:, None, :])
        return (
            cross_entropy(self.F(torch.cat([z_i, z_s], 1)), labels)
            + weights["lambda_ZI"] * cross_entropy(self.D_I(reverse_gradient(z_i)), sources)
            + weights["lambda_ZS"] * cross_entropy(self.D_S(z_s), sources)
            + weights["lambda_D"] * outer_products.square().mean()
        )

    def update(self, domains: Domains, step: int) -> None:
        super().update(domains, step)
        self.optimizer.zero_grad()
        adapted = nn.ModuleList([self.R, self.F])
        for j, (images, labels) in enumerate(domains):
            inner = copy.deepcopy(adapted)
            specific, classifier = inner
            others, their_labels = pooled(domains[:j] + domains[j + 1 :])
            logits = classifier(torch.cat([self.Q(others), specific(others)], 1))
            descend(cross_entropy(logits, their_labels), self.adam(inner.parameters()))
            add_gradients(adapted.parameters(), (weight.grad for weight in inner.parameters()), 1 / len(domains))
            with torch.no_grad():
                z_i = self.Q(images)
            loss = cross_entropy(classifier(torch.cat([z_i, specific(images)], 1)), labels)
            add_gradients(adapted.parameters(), torch.autograd.grad(loss, list(inner.parameters())), 1 / len(domains))
        self.meta_adam.step()


METHODS = {
    cls.__name__.lower(): cls
    for cls in (ERM, IRM, GroupDRO, Mixup, MLDG, CORAL, MMD, DANN, CDANN, MTL, SagNet, ARM, VREx, RSC, MDSDI)
}
