"""The sites that belong to a study, and the policy for waiting for those that fail."""

from collections.abc import Mapping


class Membership:
    """The fixed membership of a simulation, where no failure is transient. A deployment uses a subclass.

    Args:
        node_ids: Each site's node id in the Grid, by name.
    """

    reply_timeout: float | None = None
    """The seconds to wait for a reply that a round does not require."""
    can_start_with_quorum = False
    """Whether a study can start before every site has replied."""
    recovery_hint = "Finished work is saved; the same command continues from it."
    """Ends the error message of a study that stops because of its sites."""

    def __init__(self, node_ids: Mapping[str, int]) -> None:
        self._node_ids = node_ids

    def get_node_ids(self) -> Mapping[str, int]:
        """Return the node id of each current member, by name."""
        return self._node_ids

    def wait_for_sites(self, requirement: str, reasons: Mapping[str, str]) -> bool:
        """Block until a retry can succeed and return True, or return False at once.

        Args:
            requirement: A sentence that states what the study needs.
            reasons: Why each site's last request failed, by name.
        """
        return False
