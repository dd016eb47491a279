"""Finds the tokens that a language model cannot handle, and repairs them. See docs/python.md.

Importing this package loads nothing. Each name is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glitchprober.callback import FindingsError as FindingsError
    from glitchprober.callback import TrainerCallback as TrainerCallback
    from glitchprober.engine.commands.doctor import DoctorReport as DoctorReport
    from glitchprober.engine.errors import InputError as InputError
    from glitchprober.engine.errors import JobError as JobError
    from glitchprober.engine.records.diagnosis import Finding as Finding
    from glitchprober.engine.runs.scorecards import Scorecard as Scorecard
    from glitchprober.functions import check as check
    from glitchprober.functions import compare as compare
    from glitchprober.functions import doctor as doctor
    from glitchprober.functions import fix as fix
    from glitchprober.functions import scan as scan
    from glitchprober.results import CheckResult as CheckResult
    from glitchprober.results import CompareResult as CompareResult
    from glitchprober.results import ScanResult as ScanResult
    from glitchprober.results import Token as Token

_MODULES = {
    "check": "functions",
    "compare": "functions",
    "doctor": "functions",
    "fix": "functions",
    "scan": "functions",
    "TrainerCallback": "callback",
    "FindingsError": "callback",
    "DoctorReport": "engine.commands.doctor",
    "CheckResult": "results",
    "CompareResult": "results",
    "ScanResult": "results",
    "Token": "results",
    "Finding": "engine.records.diagnosis",
    "Scorecard": "engine.runs.scorecards",
    "InputError": "engine.errors",
    "JobError": "engine.errors",
}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'glitchprober' has no attribute '{name}'")
        return getattr(import_module(f"glitchprober.{_MODULES[name]}"), name)
