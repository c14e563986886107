"""gymnasium's vector environment, which takes only the name of a start method."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import tensorferry as ferry

FRAME = (128, 256, 3)


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, FRAME, np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        if action == 2:
            raise KeyError("no such move")
        frame = self.np_random.integers(0, 256, FRAME, np.uint8)
        return frame, float(action), bool(frame[0, 0, 0] < 50), False, {}


def play(envs):
    try:
        steps = [envs.reset(seed=1)[:1]] + [envs.step([it % 2, 1])[:4] for it in range(20)]
        return [[part.tobytes() for part in step] for step in steps]
    finally:
        envs.close()


@pytest.mark.parametrize(
    ("method", "shared_memory"), [("fork", False), ("spawn", True), ("forkserver", False)]
)
def test_observations_travel_through_the_arena_and_are_the_same(method, shared_memory):
    envs = AsyncVectorEnv([Noise] * 2, shared_memory=shared_memory, context=f"ferry-{method}")
    copied = ferry.default_arena().stats().copied_bytes
    assert play(envs) == play(SyncVectorEnv([Noise] * 2))
    frames = (ferry.default_arena().stats().copied_bytes - copied) // np.prod(FRAME)
    assert frames == (0 if shared_memory else 42)


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_an_environments_error_reaches_the_caller():
    envs = AsyncVectorEnv([Noise] * 2, shared_memory=False, context="ferry-fork")
    envs.reset()
    with pytest.raises(KeyError, match="no such move"):
        envs.step([0, 2])
    envs.close(terminate=True)
