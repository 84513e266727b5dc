"""An audit as text, as a ranked table and as a page of pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mdsdi.data.stored import StoredDataset
from mdsdi.errors import listed
from mdsdi.new_site.findings import Audit, Copy, Giveaway, guessing_accuracies
from mdsdi.new_site.inspection_page import MOST_SHOWN, SIDE, table_text, tile
from mdsdi.pages.html import Section, Tile, page

COLUMNS = ["finding", "rank", "score", "path", "domain", "label", "suggested", "other_path", "other_domain"]
LISTED_SHARE = 0.05
GIVEAWAY_PICTURES = 6


@dataclass(frozen=True)
class NamedAudit:
    """An audit, with the dataset that gives its numbers names and pictures."""

    audit: Audit
    dataset: StoredDataset

    def _site(self, site: int) -> str:
        return list(self.dataset.info.domains.values())[site]

    def _class(self, label: int) -> str:
        return self.dataset.info.classes[label]

    def _image(self, row: int) -> dict[str, str]:
        dataset = self.dataset
        site = self._site(dataset.domains[row])
        return {"path": dataset.names[row], "domain": site, "label": self._class(dataset.labels[row])}

    def _doubtful(self) -> np.ndarray:
        """The head of the ranking, and every flagged image below it. One whose label wins is no finding."""
        doubts = self.audit.doubts
        ranking = doubts.ranking[:0] if doubts.is_too_weak else doubts.ranking
        is_near_top = np.arange(len(ranking)) < LISTED_SHARE * len(self.dataset.labels)
        is_contested = doubts.suggested[ranking] != self.dataset.labels[ranking]
        return ranking[(is_near_top & is_contested) | doubts.is_flagged[ranking]]

    def _crosses_sites(self, copy: Copy) -> bool:
        return bool(self.dataset.domains[copy.row] != self.dataset.domains[copy.original])

    def rows(self) -> list[dict[str, Any]]:
        """Within each kind of finding, the highest score comes first."""
        doubts = self.audit.doubts
        rows: list[dict[str, Any]] = []
        for rank, row in enumerate(self._doubtful(), 1):
            finding = "likely wrong label" if doubts.is_flagged[row] else "doubtful label"
            rows.append(
                {"finding": finding, "rank": rank, "score": round(1 - float(doubts.quality[row]), 4)}
                | self._image(row)
                | {"suggested": self._class(doubts.suggested[row])}
            )
        for rank, copy in enumerate(self.audit.copies, 1):
            finding = "copy across sites" if self._crosses_sites(copy) else "copy within a site"
            other = self._image(copy.original)
            rows.append(
                {"finding": finding, "rank": rank, "score": round(copy.similarity, 4)}
                | self._image(copy.row)
                | {"other_path": other["path"], "other_domain": other["domain"]}
            )
        for rank, giveaway in enumerate(self.audit.giveaways, 1):
            score = round((giveaway.of_class + giveaway.of_site) / 200, 4)
            place = {"domain": self._site(giveaway.site), "label": self._class(giveaway.label)}
            rows.append({"finding": "site gives the class away", "rank": rank, "score": score} | place)
        return rows

    def _giveaway_text(self, giveaway: Giveaway) -> str:
        return (
            f"{self._site(giveaway.site)} holds {giveaway.of_class:.0f}% of {self._class(giveaway.label)}, which is "
            f"{giveaway.of_site:.0f}% of its images"
        )

    def sentences(self) -> list[str]:
        doubts, copies, giveaways = self.audit
        dataset = self.dataset
        flagged = [dataset.names[row] for row in doubts.ranking[doubts.is_flagged[doubts.ranking]]]
        across = sum(map(self._crosses_sites, copies))
        lines = [
            f"{len(flagged):,} of {len(dataset.labels):,} labels are likely wrong"
            + (
                f": {listed(flagged, 3)}. A hard picture looks the same, so look before you change one."
                if flagged
                else "."
            ),
            f"Near copies: {len(copies) - across:,} within a site, and {across:,} across sites"
            + (", which flatter the held-out scores." if across else "."),
        ]
        if doubts.is_too_weak:
            agreed = np.mean((doubts.suggested == dataset.labels)[doubts.is_checked])
            lines[0] = (
                f"The probe is too weak to judge these labels: it agrees with {agreed:.0%} of them. Try a backbone "
                "that "
                "was made for your field, with --backbone."
            )
        if unchecked := int((~doubts.is_checked).sum()):
            lines.append(f"{unchecked:,} label(s) were not checked: their class has too few distinct images or groups.")
        if giveaways:
            by_site, blind = guessing_accuracies(dataset.labels, dataset.domains)
            lines.append(
                f"The site gives a class away: {listed(map(self._giveaway_text, giveaways), 3)}. Guessing from the "
                f"site alone scores {by_site:.0f}%, and without it {blind:.0f}%."
            )
        elif dataset.info.has_sites:
            lines.append("No class goes with one site alone.")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "mdsdi-audit",
            "version": 1,
            "images": len(self.dataset.labels),
            "unchecked_labels": int((~self.audit.doubts.is_checked).sum()),
            "too_weak_to_judge": self.audit.doubts.is_too_weak,
            "findings": self.rows(),
        }

    def as_csv(self) -> str:
        return table_text(self.rows(), COLUMNS)

    def _tile(self, row: int, remark: str = "") -> Tile:
        image = self._image(row)
        return tile(self.dataset.picture(row), f"{image['path']}: {image['label']}{remark}")

    def as_page(self) -> str:
        doubts, copies, giveaways = self.audit
        dataset = self.dataset
        labels = [
            self._tile(row, f", but looks like {self._class(doubts.suggested[row])}")
            for row in self._doubtful()[:MOST_SHOWN]
        ]
        sections = [Section("Doubtful labels", [("The most doubtful first", labels)] if labels else [])]
        for title, is_across in (("Near copies across sites", True), ("Near copies within a site", False)):
            shown = [copy for copy in copies if self._crosses_sites(copy) == is_across][: MOST_SHOWN // 2]
            pairs = [(f"Similarity {c.similarity:.3f}", [self._tile(c.original), self._tile(c.row)]) for c in shown]
            sections.append(Section(title, pairs))
        examples = []
        for giveaway in giveaways[: MOST_SHOWN // GIVEAWAY_PICTURES]:
            rows = np.flatnonzero((dataset.labels == giveaway.label) & (dataset.domains == giveaway.site))
            examples.append((self._giveaway_text(giveaway), [self._tile(row) for row in rows[:GIVEAWAY_PICTURES]]))
        sections.append(Section("Classes that the site gives away", examples))
        paragraphs = [*self.sentences(), "findings.csv lists every finding."]
        return page("Audit of a dataset", paragraphs, [section for section in sections if section.rows], SIDE)
