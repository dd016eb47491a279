from textual.content import Content

from glitchprober.engine.jobs.progress import Stage
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import GOOD, MUTED, bar, styled


def stage_bar(stage: Stage, done: int, total: int, is_current: bool, width: int) -> Content:
    """One line: a sign for the stage's state, its name, a bar, and how far it is."""
    is_done = 0 < total <= done
    sign = styled("✓", GOOD) if is_done and not is_current else Content("▸" if is_current else " ")
    name = styled(f" {phrases.STAGE_NAMES[stage]:<18}", "bold" if is_current else "")
    how_far = phrases.amount(stage, done, total) or ("working…" if is_current else "")
    gauge = bar(done / total if total else 0, max(width - 40, 8), GOOD if is_done else "$primary")
    return Content.assemble(sign, name, gauge, (f" {how_far}", MUTED))
