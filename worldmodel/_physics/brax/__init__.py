"""Free bodies on the pipelines that come with brax: mjx, spring, positional and generalized."""

from ..mujoco import mjx_steps  # noqa: F401  # imports brax without its chatter
