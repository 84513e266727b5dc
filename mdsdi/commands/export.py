"""Writing a saved model as ONNX, once it is shown to predict the same."""

from collections.abc import Sequence
from pathlib import Path

from mdsdi.commands.predict import image_files
from mdsdi.data.images import UnreadableImageError
from mdsdi.evaluation.export import TOLERANCE, largest_difference, made_up_pictures, to_onnx
from mdsdi.evaluation.prediction import load_classifier
from mdsdi.util.errors import UserError
from mdsdi.util.files import write_file
from mdsdi.util.progress import track

# The graph's resizing may round a pixel the other way, which a steep model shows.
RESIZED_TOLERANCE = 0.05


def export(model: Path, out: Path, check: Sequence[Path] = (), method_file: Path | None = None) -> str:
    """`mdsdi export`. The images in `check` must get the same classes too. Returns what was checked."""
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Give a file, such as {out / 'model.onnx'}.")
    files, classifier = image_files(check), load_classifier(model, method_file)
    content = to_onnx(classifier, {"method": classifier.card.spec.method})
    if out.exists() and out.read_bytes() != content:
        raise UserError(f"{out} exists, and is not this model's export. Remove it, or choose another --out.")
    exact, *resized = made_up_pictures(classifier.preprocessing.size)
    gap, _ = largest_difference(content, classifier, [exact])
    resized_gap, _ = largest_difference(content, classifier, resized)
    if gap > TOLERANCE or resized_gap > RESIZED_TOLERANCE:
        raise UserError(
            f"Under onnxruntime a probability differs from PyTorch's by {max(gap, resized_gap):.2g}, so nothing was "
            "written. A method whose prediction draws at random cannot be exported; use `mdsdi.load`."
        )
    checked = f"Under onnxruntime its probabilities are within {max(gap, resized_gap):.1g} of PyTorch's."
    if files:
        try:
            pictures = ([classifier.open(file)] for file in track(files, "Checking", len(files)))
            gap, changed = largest_difference(content, classifier, pictures)
        except UnreadableImageError as error:
            raise UserError(f"An image of --check {error}. `mdsdi predict` names it.") from None
        if changed:
            raise UserError(
                f"{changed} of {len(files)} image(s) get another class under onnxruntime, by up to {gap:.2g} in a "
                "probability, so nothing was written. If that gap is small they are near ties: leave out --check."
            )
        checked += f" All {len(files):,} of your images get the same class, within {gap:.1g}."
    write_file(out, content)
    return checked
