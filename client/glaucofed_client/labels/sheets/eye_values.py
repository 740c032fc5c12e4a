"""Propose `[eyes]` settings for the unknown values of a sheet's eye column."""

import re
from collections.abc import Iterable

from glaucofed_client.labels.layout import propose_settings
from glaucofed_client.labels.normalization import is_placeholder_id
from glaucofed_client.labels.sheets.columns import SiteFiles
from glaucofed_client.labels.sheets.reader import Row
from glaucofed_client.labels.terms import LEFT, RIGHT, find_eye, parse_eye


def _guess_eye_values(rows: Iterable[Row], site: SiteFiles) -> dict[str, list[str]]:
    """Return the `[eyes]` table with an entry for each unknown value, or an empty mapping if there is none.

    The eye comes from a term in the value or from a legend in a heading. Other values fill `right`, then `left`.

    Args:
        rows: The rows of the site's sheets.
        site: Has the current settings.
    """
    headings = {row.eye: " ".join(row.details) for row in rows if parse_eye(row.eye) is None}
    if not headings:
        return {}
    table, codes = {eye: list(values) for eye, values in site.layout.eyes}, list[str]()
    for value, heading in sorted(headings.items()):
        legend = re.search(rf"\b{re.escape(value)}\s*[=:]\s*(\w+)", heading)
        eye = find_eye(legend[1] if legend else value) or ("both" if is_placeholder_id(value) else "")
        table.get(eye, codes).append(value)
    for code in codes:
        table[next((eye for eye in (RIGHT, LEFT) if not table[eye]), "both")].append(code)
    return table


def propose_sheet_values(rows: Iterable[Row], site: SiteFiles, overrides: dict[str, object]) -> str:
    """Return the end of a message with a complete `site.toml`, or an empty string if no setting is needed.

    Args:
        rows: The rows whose eye must be known.
        site: Has the current settings.
        overrides: Other settings to propose in the same file.
    """
    text = ""
    if table := _guess_eye_values(rows, site):
        overrides = {**overrides, "eyes": table}
        text = (
            "\nThe values under [eyes] are assigned by a guess. Move each to the eye that it denotes. If the column "
            'does not give the eye, set eye_column = "" under [sheet] instead.'
        )
    return text + propose_settings(site.directory, site.layout, overrides) if overrides else ""
