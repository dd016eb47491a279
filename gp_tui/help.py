"""The help page."""

from textual.content import Content

from glitchprober.gp_tui.text.phrases import CAUSE_MEANINGS, VERDICT_MEANINGS

SECTIONS = {
    "Keys": {
        "0 to 8": "panes; 0 has the answer, and a key for each next step",
        "Tab, Esc": "next field; leave a text field",
        "p": "pause the scan or fix, or continue it",
        "u": "unload the model, to free its memory",
        "/": "search the vocabulary by text or id",
        "f, s": "filter and sort the vocabulary; elsewhere, s opens settings",
        "d": "why a token has its verdict",
        "Enter": "try the token under the cursor in the console",
        "w, i": "in the study: use the suggested layers; save the plots as images",
        "Ctrl+P": "command palette, with themes",
        "q": "quit; a running job can go on in the background",
    },
    "Verdicts": VERDICT_MEANINGS,
    "Causes of a broken token": {str(cause): text for cause, text in CAUSE_MEANINGS.items()},
    "Terms": {
        "probe": "one way of asking the model to repeat a token",
        "control check": "a probe is used only if it passes on common words",
        "undertrained": "a glitch token whose embedding also looks untrained",
        "unreachable": "no text encodes to this token",
        "patch": "a repair of one token, kept only if ordinary text is unharmed",
        "held-out": "a probe that the repair was not trained on",
        "key layers": "where the SVM's features are read, and `activation` acts",
        "chance": "the probability that the model gives a token when asked for it",
        "score": "the SVM's; above 0, it expects the token to fail",
        "recall": "the share of failing tokens that the SVM flags",
        "precision": "the share of flagged tokens that do fail",
    },
}


def help_lines() -> list[Content]:
    lines = []
    for title, entries in SECTIONS.items():
        lines += [Content(), Content.styled(title, "bold")]
        for term, meaning in entries.items():
            lines.append(Content.assemble((f"{term:<14}", "$text-accent"), meaning))
    return lines[1:]
