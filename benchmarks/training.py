"""Train the robot of docs/training.md with brax's PPO, and count how often it gets the crate to the goal.

It runs that page's own examples, with the full number of steps. The targets are 80 % of new episodes after at most
ten minutes on two cores, and under 10 % for random actions.
"""

import argparse
import re
import time
from pathlib import Path

import jax

PAGE = Path(__file__).parents[1] / "docs/training.md"
EPISODES = 1024


def random_policy(observation, key):
    return jax.random.uniform(key, (3,), minval=-1, maxval=1), {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--timesteps", type=int, default=2_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    task, training, running, _ = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    settings = f"    {options.timesteps}, seed={options.seed},"
    training, replaced = re.subn(r"^    timesteps,", settings, training, flags=re.MULTILINE)
    assert replaced == 1, f"{PAGE} no longer passes timesteps to ppo.train"

    page = {}
    start, cpu_start = time.perf_counter(), time.process_time()
    exec(task + training, page)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"{options.timesteps:,} steps in {seconds:.0f} s ({cpu_seconds:.0f} s of CPU), with compiling")
    exec(running, page)
    trained = page["success_rate"](EPISODES)
    page["make_policy"] = lambda params, deterministic: random_policy
    random = page["success_rate"](EPISODES)
    print(
        f"Of {EPISODES:,} new episodes, PPO reaches the goal in {trained:.1%}, and random actions in {random:.1%}"
    )
    if trained < 0.8 or random >= 0.1 or seconds > 600:
        raise SystemExit("A target was missed.")
