"""Rejax's agents on Gymnax's environments. Each trains inside `scan`."""

from typing import Any

import jax

from programs.common import Job, program, whole


def _train(algorithm: str, seeds: int | None, steps: int, **options: Any) -> Job:
    import rejax

    agent = rejax.get_algo(algorithm).create(total_timesteps=steps, eval_freq=steps, **options)
    # An evaluation lasts as long as its episodes, which would differ between the contenders.
    agent = agent.replace(eval_callback=lambda *_: ())
    if seeds is None:
        return whole(agent.train, jax.random.PRNGKey(0))
    return whole(jax.vmap(agent.train), jax.random.split(jax.random.PRNGKey(0), seeds))


_PPO = {"num_envs": 8, "num_steps": 128, "num_epochs": 4, "num_minibatches": 4}


@program("PPO (Rejax)", chaotic=True)
def _ppo() -> Job:
    return _train("ppo", None, 8192, env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **_PPO)


@program("PPO over 8 seeds (Rejax)", chaotic=True)
def _mapped_ppo() -> Job:
    return _train("ppo", 8, 2048, env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **_PPO)


@program("DQN (Rejax)", chaotic=True)
def _dqn() -> Job:
    options = {"num_envs": 10, "buffer_size": 10_000, "fill_buffer": 100, "batch_size": 128}
    network = {"activation": "relu"}
    return _train("dqn", None, 3000, env="CartPole-v1", agent_kwargs=network, **options)


@program("SAC over 4 seeds (Rejax)", held_out=True, chaotic=True)
def _mapped_sac() -> Job:
    options = {"num_envs": 4, "buffer_size": 4096, "fill_buffer": 16, "batch_size": 128}
    return _train("sac", 4, 200, env="Pendulum-v1", **options)


@program("PQN, with layer norms (Rejax)", held_out=True, chaotic=True)
def _pqn() -> Job:
    return _train("pqn", None, 8192, env="Acrobot-v1", num_envs=16, num_steps=32, num_minibatches=4)
