"""Pong: its physics, its rendering, and its single and vector Gymnasium environments."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, strategies as st
from PIL import Image

import scripted_pong_policy
import squall
from squall.planning.loader import load_plan
from squall_envs.pong.physics import PongPhysics
from squall_envs.pong.rendering import Renderer
from squall_envs.pong.variants import VARIANT_SETS, VARIANTS, format_gymnasium_id


def create_game(name="original", **state):
    """Return one game of the variant `name`, with the attributes in `state` overwritten."""
    physics = PongPhysics([VARIANTS[name]], 1, np.random.default_rng(0))
    for key, value in state.items():
        getattr(physics, key)[0] = value
    return physics


@pytest.mark.parametrize("imports", ["squall, gymnasium", "gymnasium, squall"])
def test_importing_squall_registers_every_variant_and_set(imports):
    script = f"import {imports}; print(*(name for name in gymnasium.registry if name.startswith('squall/')))"
    env_ids = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"squall/Pong-v0", "squall/PongSmallBat-v0", "squall/PongEasy-v0"} < set(env_ids)
    assert len(env_ids) == 9 + 2


@pytest.mark.parametrize("observation", ["pixels", "state"])
@pytest.mark.parametrize("name", [*VARIANTS, *VARIANT_SETS])
def test_env_passes_check_env_and_matches_the_vector_env(name, observation):
    env = gymnasium.make(format_gymnasium_id(name), observation=observation)
    check_env(env.unwrapped, skip_render_check=name != "original")
    vector_env = gymnasium.make_vec(format_gymnasium_id(name), 1, observation=observation)
    np.testing.assert_array_equal(env.reset(seed=5)[0], vector_env.reset(seed=5)[0][0])
    for action in np.random.default_rng(0).integers(3, size=60):
        single_step, vector_step = env.step(action), vector_env.step(np.array([action]))
        assert single_step[0] in env.observation_space
        np.testing.assert_array_equal(single_step[0], vector_step[0][0])
        assert single_step[1] == vector_step[1][0]


def test_paddle_hit_reflects_the_ball_and_adds_a_fraction_of_the_paddle_velocity():
    physics = create_game(x=-55.0, y=0.0, x_speed=-4.0, y_speed=1.0)
    physics.step(np.array([2]))
    assert (physics.x_speed[0, 0], physics.y_speed[0, 0]) == (4, pytest.approx(1 + 0.7 * 4))
    assert (physics.x[0, 0], physics.paddles[0, 0]) == (-55 + 3 * 4, 16)


def test_miss_costs_a_point_and_the_last_point_terminates_the_game():
    physics = create_game(x=-70.0, y=50.0, x_speed=-4.0, points=(3, 20))
    assert [array[0] for array in physics.step(np.array([0]))] == [-1, True]
    assert not create_game("two-balls", x=(-70.0, 0), x_speed=-4.0, points=(3, 20)).step(np.array([0]))[1][0]


def test_point_with_the_second_ball_does_not_reset_the_rally():
    physics = create_game("two-balls", x=(0, 75.0), y=(0, 60.0), x_speed=(-4.0, 4.0), paddles=(30, 0))
    assert physics.step(np.array([0]))[0][0] == 1
    assert (physics.x[0, 0], physics.paddles[0, 0]) == (-16, 30)


def test_rally_is_reset_without_a_point_after_1000_frames():
    physics = create_game(y_speed=0.0)
    assert not any(physics.step(np.array([0]))[0][0] for _ in range(249))
    assert physics.y_speed[0, 0] == 0
    physics.step(np.array([0]))
    assert (physics.x[0, 0], physics.points.sum()) == (0, 0)
    assert 0.3 * 4 <= abs(physics.y_speed[0, 0]) <= 4


@given(st.sampled_from(list(VARIANTS)), st.integers(0, 999))
def test_ball_stays_inside_the_field_and_outside_the_obstacle(name, seed):
    generator = np.random.default_rng(seed)
    physics = PongPhysics([VARIANTS[name]], 16, generator)
    x, y, width, height = VARIANTS[name].obstacle or (0, 0, 0, 0)
    for _ in range(40):
        physics.step(generator.integers(3, size=16))
        assert (np.abs(physics.y) <= 80).all()
        assert not ((np.abs(physics.x - x) < width / 2) & (np.abs(physics.y - y) < height / 2)).any()


def test_frame_is_the_area_downsampled_image():
    physics = create_game("floating-block", x=10.0, y=-31.0, paddles=(20.5, -40.5))
    image = np.zeros((160, 160), np.float32)
    image[47:51, 88:92] = image[93:108, 16:21] = image[32:47, 139:144] = image[104:128, 74:86] = 255
    upsampled = Image.fromarray(image).resize((3360, 3360), Image.Resampling.NEAREST)
    frame = Renderer([VARIANTS["floating-block"]], 84).render_frames(physics)[0]
    np.testing.assert_allclose(frame, np.asarray(upsampled.reduce(40)), atol=0.51)


def test_frames_are_stacked_oldest_first_and_reset_with_the_episode():
    envs = gymnasium.make_vec("squall/Pong-v0", 2, max_episode_steps=3)
    observations = [envs.reset(seed=0)[0], *(envs.step(np.ones(2, int))[0] for _ in range(4))]
    assert observations[0].shape == (2, 4, 84, 84)
    np.testing.assert_array_equal(observations[3], np.stack([stack[:, -1] for stack in observations[:4]], 1))
    assert (observations[3][:, 0] != observations[3][:, 3]).any()
    np.testing.assert_array_equal(observations[4], observations[0])


@pytest.mark.parametrize("name", VARIANTS)
def test_random_policy_scores_below_minus_16(name):
    generator, returns, is_active = np.random.default_rng(0), np.zeros(32), np.ones(32, bool)
    physics = PongPhysics([VARIANTS[name]], 32, generator)
    while is_active.any():
        rewards, terminated = physics.step(generator.integers(3, size=32))
        returns, is_active = returns + rewards * is_active, is_active & ~terminated
    assert returns.mean() < -16


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_scripted_policy_scores_above_15(name):
    generators = np.random.default_rng(0).spawn(4)
    returns = [
        scripted_pong_policy.run_episode(PongPhysics([VARIANTS[name]], 1, generator), np.random.default_rng(1))
        for generator in generators
    ]
    print(returns)
    assert np.mean(returns) > 15


def test_variants_are_selected_by_name_number_id_or_set():
    task = load_plan({"task": {"kind": "pong", "variants": ["V1.3", "Big_Ball", "squall/Pong-v0"]}}).task
    assert task.env_names == ["squall/PongSmallBat-v0", "squall/PongBigBall-v0", "squall/Pong-v0"]
    assert load_plan({"task": {"kind": "pong", "variants": "all"}}).task.agents == 9
    with pytest.raises(squall.BadInput, match=r"task.variants: 'smal-bat' .* Did you mean 'small-bat'"):
        load_plan({"task": {"kind": "pong", "variants": "smal-bat"}})
    with pytest.raises(squall.BadInput, match=r"task.variants: got 4 environments for 2 agents"):
        load_plan({"task": "pong", "agents": 2})
