"""Safe, detected and undetected dangerous faults for each layer and site, as a CSV for an FMEDA."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from nnarmor.base.text import cell
from nnarmor.faults.results import Campaign
from nnarmor.protection.proving import Tally

_KINDS = ("safe", "dangerous_detected", "dangerous_undetected")
_COLUMNS = (
    "layer",
    "site",
    "diagnostic",
    "bits",
    "faults",
    *_KINDS,
    *(f"{kind}_share" for kind in _KINDS),
    "note",
)


def _text(rows: Iterable[Sequence[object]], unprotected: Iterable[str]) -> str:
    text = io.StringIO()
    others = (["", cell(what), "none", *[""] * 8, "no protection"] for what in unprotected)
    csv.writer(text).writerows([_COLUMNS, *rows, *others])
    return text.getvalue()


def protection_fmeda(
    tallies: Sequence[Tally], chosen: Mapping[str, str | None], pattern: str, unprotected: Iterable[str]
) -> str:
    rows = []
    for t in tallies:
        counts = (t.safe, t.detected, t.undetected)
        note = (
            "in the artefact"
            if t.site == "weights"
            else "simulated"
            if pattern == "live"
            else "by construction"
        )
        shares = (f"{count / t.faults:.6f}" if t.faults else "" for count in counts)
        rows.append(
            [cell(t.layer), t.site, chosen.get(t.layer) or "none", t.sites, t.faults, *counts, *shares, note]
        )
    return _text(rows, unprotected)


def campaign_fmeda(c: Campaign) -> str:
    """Of a model with no protection. A stratified sample has shares, and no counts that mean anything."""
    rates = ((one, one.failure.value) for one in c.layers if one.failure)
    rows = (
        [
            cell(x.name),
            c.site,
            "none",
            x.sites,
            x.faults,
            "",
            "",
            "",
            f"{1 - r:.6f}",
            0,
            f"{r:.6f}",
            "no protection",
        ]
        for x, r in rates
    )
    return _text(rows, ["all other sites"])
