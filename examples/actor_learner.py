"""Learns CartPole with several actors, one of which is killed midway.

The actors send their episodes through a queue, and the learner publishes its weights on a topic.
It needs torch and gymnasium.
"""

import argparse
import collections
import multiprocessing
import statistics
import sys

import gymnasium
import numpy as np
import torch

import tensorferry as ferry

BATCH_STEPS = 1000
DISCOUNT = 0.99
MAX_UPDATES = 500


def make_policy():
    return torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


@torch.no_grad()
def act(weights, episodes, seed):
    """Plays for ever, each episode with the newest weights."""
    env, random, policy = gymnasium.make("CartPole-v1"), np.random.default_rng(seed), make_policy()
    policy.load_state_dict(weights.get())
    while True:
        if ferry.wait([weights], timeout=0):
            policy.load_state_dict(weights.get())
        observation, _ = env.reset(seed=int(random.integers(1 << 31)))
        steps, is_over = [], False
        while not is_over:
            chances = policy(torch.from_numpy(observation)).softmax(0).numpy()
            action = int(random.random() < chances[1])
            steps.append((observation, action, chances[action]))
            observation, _, has_fallen, is_out_of_time, _ = env.step(action)
            is_over = has_fallen or is_out_of_time
        episodes.put([torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True)])


def learn(policy, optimizer, batch):
    """A clipped policy gradient, which allows for episodes that older weights played."""
    observations, actions, old_chances = map(torch.cat, zip(*batch, strict=True))
    # Each step earns 1, so a step's return follows from how many come after it.
    returns = 1 - DISCOUNT ** torch.cat([torch.arange(len(it[0]), 0, -1) for it in batch])
    advantages = (returns - returns.mean()) / returns.std()
    for _ in range(8):
        ratios = policy(observations).softmax(1).gather(1, actions[:, None])[:, 0] / old_chances
        gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        optimizer.zero_grad()
        (-gains.mean()).backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--goal", type=int, default=300, help="steps in an episode, up to 500")
    options = parser.parse_args()

    torch.set_num_threads(1)
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.005)
    weights, episodes = ferry.Topic(), ferry.Queue(maxsize=options.actors)

    def start_actor():
        # Subscribing here rather than in the actor means that it cannot miss these weights.
        with weights.subscribe() as subscription:
            weights.publish(policy.state_dict())
            args = (subscription, episodes, np.random.SeedSequence())
            actor = multiprocessing.get_context("fork").Process(target=act, args=args, daemon=True)
            actor.start()
        actors[actor.sentinel] = actor

    def next_episode():
        while dead := [it for it in ferry.wait([episodes, *actors]) if it is not episodes]:
            (actor := actors.pop(dead[0])).join()
            if actor.exitcode >= 0:
                sys.exit("an actor failed")
            print(f"actor {actor.pid} was killed, so another takes its place")
            start_actor()
        return episodes.get()

    actors, lengths, has_killed = {}, collections.deque(maxlen=20), False
    for _ in range(options.actors):
        start_actor()
    for update in range(1, MAX_UPDATES + 1):
        batch = []
        while sum(len(episode[0]) for episode in batch) < BATCH_STEPS:
            batch.append(next_episode())
            lengths.append(len(batch[-1][0]))
        learn(policy, optimizer, batch)
        weights.publish(policy.state_dict())
        length = statistics.mean(lengths)
        print(f"update {update}: the pole stays up for {length:.0f} steps", flush=True)
        if length >= options.goal and has_killed:
            return print(f"learned in {update} updates")
        if length >= options.goal / 2 and not has_killed:
            next(iter(actors.values())).kill()
            has_killed = True
    sys.exit(f"it has not learned in {MAX_UPDATES} updates")


if __name__ == "__main__":
    main()
