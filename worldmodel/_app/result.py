"""What an experiment returns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..inference import Posterior

CONFIG, METRICS, POSTERIOR, REPORT = OWN_FILES = "config.yaml", "metrics.json", "posterior.h5", "report.html"


@dataclass(frozen=True, eq=False)
class Result:
    """The findings of an experiment, which `worldmodel run` stores and turns into a report.

    An image is depth, (height, width), or colour, (height, width, 3), as bytes or from 0 to 1.

    Attributes:
        metrics: Numbers, flags or words by name.
        prior: Draws by site. Each of these sites is drawn against the posterior's.
        truth: Values by site, marked in those drawings.
        frames: Some observed images, and the same ones as inferred.
        animation: Images to play at the world's `dt`.
        figures: Matplotlib figures or images, by caption.
        files: Text or bytes to write to the run's folder, by file name.
        notes: Sentences for the top of the report.
    """

    metrics: Mapping[str, Any]
    _: KW_ONLY
    posterior: Posterior | None = None
    prior: Mapping[str, ArrayLike] = field(default_factory=dict)
    truth: Mapping[str, ArrayLike] = field(default_factory=dict)
    frames: tuple[ArrayLike, ArrayLike] | None = None
    animation: ArrayLike | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", {name: _plain(name, v) for name, v in self.metrics.items()})
        if isinstance(self.notes, str):
            object.__setattr__(self, "notes", [self.notes])
        for name in self.files:
            if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or name.lower() in OWN_FILES:
                raise ValueError(
                    f"a file's name must be a plain one, other than {', '.join(OWN_FILES)}, not {name!r}"
                )


def _plain(name: str, value: Any) -> float | str | None:
    """A metric as a JSON value."""
    if not isinstance(name, str) or name == "format_version":
        raise ValueError(f"a metric's name must be text, other than 'format_version', not {name!r}")
    if value is None or isinstance(value, str):
        return value
    number = np.asarray(value)
    if number.shape or number.dtype.kind not in "biuf":
        raise ValueError(f"the metric {name!r} must be one number, flag or word, not {value!r:.80}")
    plain: float = float(str(number)) if number.dtype.kind == "f" else number.item()  # float32's own digits
    return plain if np.isfinite(plain) else None
