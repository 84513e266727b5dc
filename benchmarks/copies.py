"""How the search for near copies grows with the number of pictures."""

from functools import partial
from statistics import fmean

import numpy as np
from PIL import Image

from benchmarks.timing import Result, seconds, summary
from mdsdi.data.copies import Copy, find_copies
from mdsdi.data.sketches import SketchFile
from mdsdi.util.seeds import stream

COPIED_EVERY = 20


def made_up_sketches(count: int) -> np.ndarray:
    """Clouds with grain. Every twentieth is the one before it, panned by a pixel."""
    random = stream("copies benchmark", count)
    sketches = SketchFile()
    for index in range(count):
        is_copy = index % COPIED_EVERY == 1
        if not is_copy:
            clouds, grain = (
                Image.fromarray(random.randint(256, size=(side, side, 3), dtype=np.uint8)).resize((97, 96))
                for side in (5, 24)
            )
            picture = Image.blend(clouds, grain, 0.3)
        sketches.add(picture.crop((is_copy, 0, 96 + is_copy, 96)))
    return sketches.as_array()


def searching(counts: tuple[int, int]) -> Result:
    """The small search is timed before and after the large one, since one would sample the machine's noise."""
    few, many = counts
    sketches = {count: made_up_sketches(count) for count in counts}
    found: dict[int, list[Copy]] = {}

    def search(count: int) -> None:
        found[count] = find_copies(sketches[count], np.arange(count))

    small = [seconds(partial(search, few)) for _ in range(3)]
    large = seconds(partial(search, many))
    small += [seconds(partial(search, few)) for _ in range(3)]
    planted = sum(copy.row % COPIED_EVERY == 1 and copy.original == copy.row - 1 for copy in found[many])
    return {
        "seconds": {str(few): summary(small), str(many): round(large, 1)},
        "time_ratio": round(large / fmean(small), 1),
        "share_of_copies_found": round(planted / (many / COPIED_EVERY), 4),
        "false_copies": len(found[many]) - planted,
    }
