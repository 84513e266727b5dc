"""Heat maps of a comparison's worst mistakes, each from the model that made it: the one without that picture's site."""

from collections import defaultdict
from collections.abc import Sequence

from PIL import Image

from mdsdi.comparison.candidates import Candidate
from mdsdi.comparison.ensemble import assembled
from mdsdi.comparison.mistakes import Weakness
from mdsdi.comparison.trials import CandidateScorer
from mdsdi.evaluation.heat_maps import heat_tiles
from mdsdi.evaluation.prediction import Classifier, load_classifier
from mdsdi.pages.html import SIDE
from mdsdi.util.machine import release_memory
from mdsdi.util.progress import track

MAPPED_WEAKNESSES = 4
MAPS_OF_EACH = 2
# By row.
Heat = dict[int, list[tuple[Image.Image, str]]]


def mistake_maps(scorer: CandidateScorer, shipped: Candidate, weaknesses: Sequence[Weakness]) -> Heat:
    by_fold = defaultdict(list)
    for weakness in weaknesses[:MAPPED_WEAKNESSES]:
        for row, answer in weakness.examples[:MAPS_OF_EACH]:
            by_fold[int(scorer.folds.of_image[row])].append((row, scorer.workspace.info.classes.index(answer)))
    heat: Heat = {}
    for fold, mistakes in track(by_fold.items(), "Drawing heat maps", len(by_fold)):
        release_memory()
        classifier = _without(scorer, shipped, fold)
        heat |= {row: heat_tiles(classifier, scorer.dataset.picture(row), label, SIDE) for row, label in mistakes}
        del classifier  # an ensemble can take most of a gigabyte
    return heat


def _without(scorer: CandidateScorer, shipped: Candidate, fold: int) -> Classifier:
    if shipped in scorer.planners:
        job = scorer.job(shipped, [fold], scorer.seeds[0], fold)
        return load_classifier(job.slot.folder, job.method_path, in_float32=True)
    card, model, _ = assembled(scorer, shipped.members or (shipped,), [fold])
    return Classifier(model, card).eval()
