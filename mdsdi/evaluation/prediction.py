"""Using a trained model."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from mdsdi.data.images import UnreadableImageError, decode
from mdsdi.evaluation.saved_model import ModelCard, build_method, read_model
from mdsdi.evaluation.scoring import SMALLEST_BATCH, batch_positions, evaluating, in_first_order
from mdsdi.methods.base import Method
from mdsdi.models.backbone import Execution
from mdsdi.spec import method_names
from mdsdi.spec.data_config import Data
from mdsdi.spec.runs import METHOD_FILE, MODEL_FILE
from mdsdi.util.errors import UserError
from mdsdi.util.progress import track
from mdsdi.util.seeds import derive

Picture = str | Path | Image.Image
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Classifier(nn.Module):
    """Call it on a preprocessed batch for logits, or give `predict` files or PIL images."""

    def __init__(self, method: Method[Any], card: ModelCard) -> None:
        super().__init__()
        self.method = method
        self.card = card
        self.classes = card.classes
        self.preprocessing = card.preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.method(images)

    def preprocess(self, pictures: Sequence[Picture]) -> Tensor:
        """A batch, prepared as in validation, on the model's device."""
        weight = next(self.parameters())
        pixels = torch.stack([self.preprocessing.pixels(self._open(picture)) for picture in pictures])
        return self.preprocessing.inputs(pixels.to(weight.device), weight.dtype)

    def predict(self, pictures: Sequence[Picture]) -> Tensor:
        """Probabilities, [len(pictures), len(classes)]. MTL and ARM take the pictures to be of one domain."""
        if not pictures:
            return torch.empty(0, len(self.classes))
        spec = self.card.spec
        positions = batch_positions(len(pictures), self.method, spec.backbone.batch_size, SMALLEST_BATCH, spec.seed)
        with evaluating(self.method), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive("evaluation", spec.seed))
            outputs = [
                self(self.preprocess([pictures[index] for index in part])).softmax(1)
                for part in track(positions, "Predicting", len(positions))
            ]
        return in_first_order(outputs, positions)

    def _open(self, picture: Picture) -> Image.Image:
        if isinstance(picture, Image.Image):
            # Through a lossless file, so that it meets the same rules for modes and orientation.
            file = io.BytesIO()
            picture.save(file, "PNG" if picture.mode in PNG_MODES else "TIFF", exif=picture.getexif())
            return decode(file.getvalue())
        try:
            return decode(Path(picture).read_bytes(), self.preprocessing.size, Data.max_megapixels)
        except UnreadableImageError as error:
            raise UserError(f"{picture} {error}. Replace it, or leave it out.") from None


def load_classifier(directory: Path, method_file: Path | None = None) -> Classifier:
    file = directory if directory.is_file() else directory / MODEL_FILE
    if not file.is_file():
        raise UserError(
            f"{directory} holds no {MODEL_FILE}. Give the --out folder of `mdsdi train`, or a run's folder such as "
            "data/models/DATASET/DOMAIN/METHOD/seed0."
        )
    card, weights = read_model(file)
    is_own = card.spec.method not in method_names.BUILT_IN or file.with_name(METHOD_FILE).exists()
    if method_file is None and card.spec.method not in method_names.RESERVED and is_own:
        raise UserError(
            f"This model needs the code of the method '{card.spec.method}'. If you trust its copy, pass "
            f"--method-file {file.with_name(METHOD_FILE)} (in Python, method_file=)."
        )
    with torch.random.fork_rng(devices=[]):
        method = build_method(card, method_file, Execution(), pretrained=False)
    try:
        method.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"{file} does not fit the method's code. Give the file it was trained with. {error}") from None
    return Classifier(method, card).eval()
