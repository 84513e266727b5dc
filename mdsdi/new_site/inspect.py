"""How a new site's unlabelled images look to a saved model."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mdsdi.data.archives import is_archive
from mdsdi.errors import UserError
from mdsdi.evaluation.reading import Reading
from mdsdi.new_site import inspection_page
from mdsdi.new_site.inspection import inspect_site
from mdsdi.new_site.site_model import SiteModel, SourceData
from mdsdi.pages.results import ResultTable, with_summary
from mdsdi.spec.command_line import Changes, Place, as_list, optional_path
from mdsdi.util.outputs import Outputs

REPORT_FILE = "report.html"
IMAGES_FILE = "images.csv"
SUMMARY_FILE = "inspection.json"
PICKS_FILE = "to_label.csv"
HOW_TO_SEE_MORE = "--out DIR adds a page of pictures, and --pick 20 the images most worth labelling."


def inspect(
    model: Place,
    images: Place | Sequence[Place],
    out: Place | None = None,
    *,
    pick: int = 0,
    sources: Place | None = None,
    settings: Changes = None,
    params: Place | None = None,
    method_file: Place | None = None,
) -> ResultTable:
    """Say whether a new site differs from the sources, and what accuracy to expect. Returns a row for each image.

    `out` gets a page, those rows, the summary, and a sheet of the `pick` images that are most worth labelling.
    """
    out = optional_path(out)
    paths = list(map(Path, as_list(images)))
    if pick < 0:
        raise UserError(f"--pick is {pick}. Give the number of images that you will label, such as 20.")
    if pick and (archives := list(filter(is_archive, paths))):
        raise UserError(
            f"The sheet of --pick names files, and {archives[0]} is an archive. Unpack it, and give its folder."
        )
    if out:
        names = [REPORT_FILE, IMAGES_FILE, SUMMARY_FILE]
        Outputs(out, "inspect", paths).check([*names, PICKS_FILE] if pick else names)
    reading = Reading.of(settings, params, only_reading=sources is None)
    with reading.find(paths) as given:
        site_model = SiteModel(Path(model), reading, optional_path(method_file))
        study = site_model.study(None if sources is None else SourceData(sources, settings, params))
        pictures = site_model.pictures(given)
        if pick > len(pictures.files):
            raise UserError(f"--pick is {pick:,}, and there are {len(pictures.files):,} distinct images. Pick fewer.")
        features, logits = site_model.see(pictures.files, study.statistics.findings.scale)
        found = inspect_site(study, site_model.card.classes, pictures.names, features, logits, pick, pictures.notes)
        if out:
            contents = {
                REPORT_FILE: inspection_page.as_page(
                    found, lambda row: site_model.classifier.open(pictures.files[row])
                ),
                IMAGES_FILE: inspection_page.as_csv(found),
                SUMMARY_FILE: json.dumps(found.as_json(), indent=1) + "\n",
            }
            if pick:
                contents[PICKS_FILE] = inspection_page.labelling_sheet(found)
            Outputs(out, "inspect", paths).write(contents)
    where = f"The report is {out / REPORT_FILE}." if out else HOW_TO_SEE_MORE
    rows = pd.DataFrame(inspection_page.image_rows(found)).set_index("path")
    return with_summary(rows, found.as_json(), "\n".join([*inspection_page.findings(found), "", where]))
