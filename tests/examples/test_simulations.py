"""The examples that solve equations, against physics and linear algebra."""

import numpy as np

import dynfuse
from tests.support.specs import SPECS


def test_the_first_dark_fringe_lies_where_the_paths_differ_by_half_a_wave():
    loop = dynfuse.compile(SPECS / "examples" / "waves.yaml", device="cpu").loop()
    loop.run()
    screen = 200
    brightness = sum(loop.run(steps=1)["u"][:, screen] ** 2 for _ in range(28))  # One period.
    y = np.arange(200) - 99.5
    behind_wall = screen - 72
    detour = np.hypot(behind_wall, y + 24) - np.hypot(behind_wall, y - 24)
    dark = 100 + np.argmin(brightness[100:130])
    assert abs(dark - np.argmin(abs(detour - 14 / 2))) <= 1
    assert brightness[dark] < brightness[100] / 20


def test_a_physics_informed_network_finds_the_springs_motion():
    outputs = dynfuse.compile(SPECS / "examples" / "physics_informed.yaml", device="cpu").run()
    assert outputs["error"] < 0.005 and outputs["loss"][-1] < outputs["loss"][0] / 1e5


def test_conjugate_gradients_stop_at_the_solution():
    n = 15
    outputs = dynfuse.compile(SPECS / "examples" / "conjugate_gradients.yaml", {"n": n}, "cpu").run()
    line = (2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)) * (n + 1) ** 2
    solution = np.linalg.solve(np.kron(line, np.eye(n)) + np.kron(np.eye(n), line), np.ones(n * n))
    np.testing.assert_allclose(outputs["x"].ravel(), solution, rtol=1e-4)
    assert outputs["error"][-1] < 1e-5 <= outputs["error"][:-1].min()
