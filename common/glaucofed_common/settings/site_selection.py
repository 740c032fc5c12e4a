"""The `hospitals` setting, applied to the sites of a simulation or of a deployment."""

from collections.abc import Collection

from glaucofed_common.core.errors import GlaucofedError


def select_site_names(
    requested_names: Collection[str] | None, available_names: Collection[str], removed_names: Collection[str] = ()
) -> list[str]:
    """Return the sorted names of the sites that take part in a study.

    Args:
        requested_names: The value of `Study.hospitals`. None selects every available site.
        available_names: The registered sites, or the site directories of a simulation.
        removed_names: Sites that were once available. They may be requested, so that a study resumes without them.

    Raises:
        GlaucofedError: If a requested name is neither available nor removed.
    """
    if unknown_names := set(requested_names or ()) - {*available_names, *removed_names}:
        raise GlaucofedError(
            f"hospitals lists {', '.join(map(repr, sorted(unknown_names)))}. Choose from: "
            f"{', '.join(sorted(available_names))}."
        )
    return sorted(name for name in available_names if requested_names is None or name in requested_names)
