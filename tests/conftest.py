import os


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a terminal or a process."""
    return os.cpu_count() + 1


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="times to kill -9 a scan or a fix")
    parser.addoption(
        "--agreement-tokens",
        type=int,
        default=6,
        help="random tokens of each real model and probe to compare with plain generation",
    )


def pytest_configure(config):
    """The fixtures import torch, which the process that only deals the tests out does not need."""
    if not config.getoption("numprocesses"):
        config.pluginmanager.import_plugin("tests.fixtures")
