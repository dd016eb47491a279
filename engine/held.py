"""What the engine keeps between jobs: the loaded model, and what was prepared for it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.model.loading import LanguageModel
    from engine.model.source import Source
    from engine.repair.contexts import Stream
    from engine.repair.embedding.materials import Materials
    from engine.settings import Settings


@dataclass
class Resident:
    source: "Source"
    model: "LanguageModel"
    asked: "Settings"  # as they were when it was loaded
    streams: "list[Stream] | None" = None
    materials: "Materials | None" = None


@dataclass
class Held:
    resident: Resident | None = None
