import re

import numpy as np
import pytest
from hypothesis import settings
from problems import draw_gaussian_matrix

import sparsefold as sf
from sparsefold.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def matrix():
    return draw_gaussian_matrix(40, 80)


@pytest.fixture(scope="session")
def solver(matrix):
    return sf.fit(matrix)


@pytest.fixture(scope="session")
def side_solver(matrix):
    return sf.fit(matrix, side=True)


@pytest.fixture(scope="session")
def image_model():
    return sf.load("nir-compress-25")


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command in a temporary directory; return stdout, or stderr if `code` is not 0."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, code=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        out, err = capfd.readouterr()
        err = re.sub(r"sparsefold: compiling .*\n", "", err)
        assert exit_info.value.code == code, err
        if code == 1:
            assert err.startswith("sparsefold: ")
            assert err.count("\n") == 1
        return err if code else out

    return run_command


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")
