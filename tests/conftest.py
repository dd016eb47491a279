def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="times to kill -9 a scan or a fix")
    parser.addoption(
        "--agreement-tokens",
        type=int,
        default=4,
        help="random tokens of each real model and probe to compare with plain generation",
    )


def pytest_configure(config):
    """The fixtures import torch, which the process that only deals the tests out does not need."""
    if not config.getoption("numprocesses"):
        config.pluginmanager.import_plugin("tests.fixtures")
