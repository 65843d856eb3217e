"""Free bodies on the pipelines that come with brax: mjx, spring, positional and generalized."""

from .. import mujoco  # noqa: F401  # imports brax without its chatter
