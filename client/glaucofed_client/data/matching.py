"""Match a site's images to those in a ledger, including copies that were re-encoded, rescaled or mirrored."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from itertools import batched
from typing import Self

from glaucofed_client.data.ledger import TrainingRecord
from glaucofed_client.data.signature_store import SIGNATURE_BATCH_SIZE, SignatureStore
from glaucofed_client.photographs.cache import CropCache
from glaucofed_client.photographs.similarity import find_similar_pairs


@dataclass(frozen=True)
class ImageMatches:
    """The matches between a site's current images and one ledger. All values are image digests."""

    originals: Mapping[str, Set[str]]
    """For each current image, the ledger's images of which it is an identical or modified copy."""
    same_eye_images: Mapping[str, Set[str]]
    """For each current image, `originals` and the ledger's other images of the same eye."""
    ledger_digests: Set[str]
    uncompared_digests: Set[str]
    """The ledger's images that are absent from the site and have no signature."""

    @classmethod
    def find_matches(cls, record: TrainingRecord, digests: Set[str], cache: CropCache) -> Self:
        """Compare the current images with the ledger's.

        Args:
            record: Any record of the ledger.
            digests: The site's current images.
            cache: The cache that holds `digests`. It also supplies signatures that an earlier release did not store.

        Raises:
            GlaucofedError: If a file of the ledger is corrupt.
        """
        store = SignatureStore(record.ledger_directory)
        ledger_digests = record.load_ledger_digests() | store.list_digests()
        store.import_signatures(cache, ledger_digests)
        originals = {digest: {digest} if digest in ledger_digests else set() for digest in digests}
        same_eye_images = {digest: set(matches) for digest, matches in originals.items()}
        # An image that is still present needs no comparison, since the dataset groups it with its duplicates.
        absent_digests = ledger_digests - digests
        for candidate_batch in batched(sorted(absent_digests), SIGNATURE_BATCH_SIZE):
            candidates = store.load_signatures(candidate_batch)
            for query_batch in batched(sorted(digests), SIGNATURE_BATCH_SIZE):
                for query, candidate, is_copy in find_similar_pairs(cache.load_signatures(query_batch), candidates):
                    same_eye_images[query].add(candidate)
                    if is_copy:
                        originals[query].add(candidate)
        return cls(originals, same_eye_images, ledger_digests, absent_digests - store.list_digests())

    @property
    def is_same_collection(self) -> bool:
        """Whether over half of the smaller collection matches. Different sites may share a few images."""
        match_count = sum(map(bool, self.originals.values()))
        return 2 * match_count > min(len(self.ledger_digests), len(self.originals))
