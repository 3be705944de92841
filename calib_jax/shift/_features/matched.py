"""What a match returns."""

from typing import TYPE_CHECKING, Any

import numpy as np


class Matched:
    """A network whose statistics suit a new site, to call as `predict(batch)`. Printing it says what was done.

    It gives logits [B, C], or [K, B, C] for an ensemble. For PyTorch it is a `torch.nn.Module`. After a shift, the
    logits are the mean of three networks': the original, one with its early layers matched, and one with all matched.
    That limits the harm of wrong class shares. `model` and `variables` hold the last alone, for a single forward pass.

    Attributes:
        shifted: whether the test found a shift. If not, this is the network as it was.
        statistic: the test's, which is about 1 or less without a shift. The test fires above 4.
        shares: [C], the class shares that were stated or estimated, or None if the test did not fire. An estimate
            serves the match, and is too rough to be read as a prevalence.
        model: the fully matched copy of an NNX or PyTorch model, or the Linen module.
        variables: a Linen module's fully matched variables, in the form in which they were given, or None.
    """

    shifted: bool
    statistic: float
    shares: np.ndarray | None
    model: Any
    variables: Any
    _num_images: int
    _match_digest: str  # by which a pipeline knows that its decision was fitted elsewhere

    if TYPE_CHECKING:

        def __call__(self, batch: Any) -> Any: ...

    def __str__(self) -> str:
        found = f"in {self._num_images:,} images (statistic {self.statistic:.1f})"
        if self.shares is None:
            return f"The test found no shift {found}, so the network is unchanged."
        return (
            f"The test found a shift {found}, so the network's features were matched to them. "
            f"The largest class share was taken to be {self.shares.max():.0%}."
        )
