"""The localizers by method name."""

import hashlib
from collections.abc import Callable

from glaucofed_client.discs import localizer, saliency_cnn
from glaucofed_client.discs.classical import HoughLocalizer, SaliencyLocalizer
from glaucofed_client.discs.disc import Localizer
from glaucofed_common.core.enums import LocalizerMethod

# The constructor of a method in `WEIGHTS_PATHS` accepts the path of another weights file.
FINDERS: dict[LocalizerMethod, Callable[..., Localizer]] = {
    LocalizerMethod.NETWORK: localizer.NetworkLocalizer,
    LocalizerMethod.HOUGH: HoughLocalizer,
    LocalizerMethod.SALIENCY: SaliencyLocalizer,
    LocalizerMethod.SALIENCY_CNN: saliency_cnn.SaliencyCnnLocalizer,
}
WEIGHTS_PATHS = {
    LocalizerMethod.NETWORK: localizer.DEFAULT_WEIGHTS_PATH,
    LocalizerMethod.SALIENCY_CNN: saliency_cnn.DEFAULT_WEIGHTS_PATH,
}


def get_localizer_version(method: LocalizerMethod) -> str:
    """Return the name of `method`, followed by a hash of its weights if it has any.

    Args:
        method: A key of `FINDERS`.
    """
    if method not in WEIGHTS_PATHS:
        return method
    return f"{method}-{hashlib.sha256(WEIGHTS_PATHS[method].read_bytes()).hexdigest()[:12]}"
