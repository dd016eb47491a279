"""Settings of each kind of job: one definition behind the options, forms and stored runs."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from glitchprober.engine.errors import InputError
from glitchprober.profiles.reading import describe

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow"]  # of a file to check
StrategyName = Literal["full", "paper", "exhaustive", "random", "hunter", "magikarp"]
MethodName = Literal["embedding", "activation", "rule", "split", "finetune"]
TokenGroup = Literal["broken", "undertrained", "glitch", "failed"]
DtypeName = Literal["float32", "bfloat16", "float16"]
FeatureKind = Literal["attention", "gate", "data"]
KIND_NAMES = {"attention": "attention patterns", "gate": "MLP gate", "data": "MLP data"}

IN_MEMORY = "in-memory:"  # begins such a model's name; no Hugging Face name has a colon
OLLAMA = "ollama:"  # likewise
GGUF, SERVED = "gguf-", "server-"  # begin such a model's revision

# These change how a scan runs and not what it finds, so they never make another run.
EXECUTION_SETTINGS = {
    "device",
    "gpus",
    "max_memory",
    "batch_size",
    "stock_kernels",
    "trust_remote_code",
}
RESUME_SETTINGS = EXECUTION_SETTINGS | {"server", "server_model"}  # a server may have moved
DOCTOR_SETTINGS = (RESUME_SETTINGS | {"probe", "dtype"}) - {"gpus"}


def _canonical_ranges(text: str | None) -> str | None:
    if text is None:
        return None
    spans = parse_ranges(text)
    return ",".join(f"{s[0]}-{s[-1]}" if s[0] != s[-1] else str(s[0]) for s in spans)


Ranges = Annotated[str | None, AfterValidator(_canonical_ranges)]
Kind = TypeVar("Kind", bound=BaseModel)


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    probe: str = Field(
        default="echo",
        description="How to ask: echo, paper, paper-literal, authors, spell, length, "
        "one of your own, or a TOML file.",
    )
    strategy: StrategyName = Field(
        default="full",
        description="full tests every token and measures the SVM; paper tests only what the "
        "SVM flags; exhaustive tests every token without an SVM; random, hunter and magikarp are "
        "the baselines.",
    )
    ids: Ranges = Field(
        default=None, description="Only these tokens, such as 100-199,4000. Default: all."
    )
    server: str | None = Field(
        default=None,
        description="Test what llama.cpp, vLLM or SGLang runs at this URL. MODEL then gives only "
        "the tokenizer. Any API key goes in GLITCHPROBER_API_KEY.",
    )
    server_model: str | None = Field(
        default=None, description="Which model, if the server has several."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed of the random sample.")
    device: str = Field(
        default="auto",
        description="auto, cpu, mps, cuda, or one card such as cuda:1. With auto or cuda, a model "
        "too large for one card is spread over all of them.",
    )
    gpus: int = Field(
        default=1, ge=1, le=64, description="Cards that share the scan, each with its own copy."
    )
    max_memory: str | None = Field(
        default=None, description="The most to use on each device, such as 24GB. Default: no limit."
    )
    dtype: Literal["auto", DtypeName] = Field(
        default="auto", description="auto is float32 on a CPU and for small models."
    )
    skip_control: bool = Field(
        default=False, description="Scan even if the model fails the probe on common words."
    )
    sample_rate: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="Share of the tokens that train the SVM (γ). At its default, "
        "full takes at most 5,120.",
    )
    components: int = Field(default=75, ge=1, le=1024, description="Dimensions that PCA keeps (P).")
    svm_c: float = Field(default=1.0, gt=0, le=1000, description="The SVM's penalty on errors (C).")
    svm_degree: int = Field(default=3, ge=1, le=8, description="Degree of the SVM's polynomial.")
    key_layers: Ranges = Field(
        default=None,
        description="Layers to read features from, such as 19-28. Default: the model's profile.",
    )
    features: str = Field(
        default="attention,gate,data",
        description="What to read there: attention patterns, MLP gate, MLP data.",
    )
    block_size: int | None = Field(
        default=None, ge=1, description="Tokens between checkpoints. Default: some seconds' worth."
    )
    batch_size: int | None = Field(
        default=None, ge=1, description="Tokens in a forward pass. Default: what memory allows."
    )
    stock_kernels: bool = Field(
        default=False, description="Run only transformers' own code, several times slower."
    )
    trust_remote_code: bool = Field(
        default=False, description="Run the Python code that comes with the model."
    )

    @field_validator("features")
    @classmethod
    def _canonical_features(cls, text: str) -> str:
        known = get_args(FeatureKind)
        asked = set(text.replace(",", " ").split())
        if not asked or not asked.issubset(known):
            raise ValueError(f"should be one or more of {','.join(known)}")
        return ",".join(kind for kind in known if kind in asked)

    @field_validator("server")
    @classmethod
    def _a_url(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if re.search("[@?#]", text):
            raise ValueError("a URL is stored, so a key goes in GLITCHPROBER_API_KEY instead")
        url = text.strip() if "://" in text else f"http://{text.strip()}"
        if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):
            raise ValueError("should be a URL such as http://localhost:8080")
        return re.sub(r"(/v1(/chat)?)?(/completions?|/models)?/*$", "", url)

    @field_validator("max_memory")
    @classmethod
    def _a_size(cls, text: str | None) -> str | None:
        if text is not None:
            parse_size(text)
        return text

    @field_validator("device")
    @classmethod
    def _known_device(cls, text: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", text):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return text


class FixSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    method: MethodName = Field(
        default="embedding",
        description="embedding learns new embedding rows; split stops the tokenizer from producing "
        "the tokens; activation is the paper's repair, and rule and finetune its baselines.",
    )
    tokens: TokenGroup = Field(default="broken", description="Which tokens to repair.")
    ids: Ranges = Field(default=None, description="Only those among these ids. Default: all.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed of the samples.")
    variant: Literal["paper", "authors"] = Field(
        default="paper", description="activation, rule: as printed, or as in the authors' code."
    )
    always_on: bool = Field(
        default=False, description="activation, rule: act on all text, to measure that harm."
    )
    threshold: float = Field(default=1.0, description="A neuron is active above this (m).")
    active_share: float = Field(
        default=0.99, ge=0, lt=1, description="Promote neurons active on more of the normal tokens."
    )
    sample_rate: float = Field(
        default=0.1, gt=0, le=1, description="Share of the normal tokens that are measured (γ)."
    )
    k1: float | None = Field(default=None, description="Slope of β. Default: tuned.")
    b1: float | None = Field(default=None, description="Intercept of β. Default: tuned.")
    k2: float | None = Field(default=None, description="Slope of α. Default: tuned.")
    b2: float | None = Field(default=None, description="Intercept of α. Default: tuned.")
    beta_min: float = Field(default=0.0, description="Lower clamp of β.")
    beta_max: float = Field(default=3.0, description="Upper clamp of β.")
    alpha_min: float | None = Field(
        default=None, gt=0, description="Lower clamp of α. Default: 1, or the authors' 2."
    )
    alpha_max: float = Field(default=5.0, gt=0, description="Upper clamp of α.")
    calibration_share: float = Field(
        default=0.25, gt=0, lt=1, description="Share of the tokens to tune on, and not to score."
    )


class ContextShape(NamedTuple):
    before: int  # tokens of the opening
    after: int  # positions that are compared with the teacher's
    contexts: int  # of each token, to train on


class TrainingSettings(BaseModel, frozen=True):
    """The tuned numbers of the embedding repair. They are stored with a fix, and are no options."""

    contexts: int = 16  # of each token, in each of the two short shapes
    short_opening: int = 8  # tokens before the token
    long_opening: int = 28
    near: int = 4  # positions after the token, in the short shapes
    positions: int = 12  # of each token in a step; twice as many in the far shape
    steps: int = 42
    learning_rate: float = 0.2  # in standard deviations of the input matrix
    working_rate: float = 0.03  # likewise, for a token that is its own teacher
    momentum: float = 0.8
    hidden_weight: float = 0.3  # beside the KL divergence
    copy_weight: float = 0.2  # for a token that keeps its output row
    fit_prompts: int = 6  # copying prompts that an output row is fitted on
    ridge: float = 0.2  # of the map from input rows to a first guess at an output row
    move_cost: float = 0.003  # of moving an output row from its guess
    logit_cost: float = 0.0005  # of what that move does to its logits in ordinary text

    @property
    def shapes(self) -> list[ContextShape]:
        middling = (self.short_opening + self.long_opening) // 2
        return [
            ContextShape(self.short_opening, self.near, self.contexts),
            ContextShape(self.long_opening, self.near, self.contexts),
            ContextShape(middling, 2 * self.positions, max(1, self.contexts // self.near)),
        ]


class CheckSettings(BaseModel, frozen=True, extra="forbid"):
    tokens: TokenGroup = "broken"
    format: Format | None = None


class StudySettings(BaseModel, frozen=True, extra="forbid"):
    tokens: int = Field(
        default=512, ge=4, le=8192, description="The most failed tokens, and normal ones, to read."
    )


class EvaluationSettings(BaseModel, frozen=True, extra="forbid"):
    tables: Ranges = Field(
        default="1-7", description="Which of the paper's tables. 8 needs glitchprober[tasks]."
    )
    seeds: int = Field(default=3, ge=1, le=20, description="Seeds to take the spread over.")
    tokens: TokenGroup = Field(default="glitch", description="Tables 5, 8: the tokens to repair.")
    tasks: str = Field(
        default="gsm8k,humaneval,humaneval_5,mmlu",
        description="Table 8: tasks of lm-evaluation-harness.",
    )
    task_folder: str | None = Field(default=None, description="Table 8: your own task files.")
    limit: int | None = Field(default=None, ge=1, description="Table 8: examples from each task.")
    run_model_code: bool = Field(
        default=False, description="Table 8: run the code that the model writes, unsandboxed."
    )

    @field_validator("tables")
    @classmethod
    def _known_tables(cls, text: str) -> str:
        if (spans := parse_ranges(text))[0].start < 1 or spans[-1].stop > 9:
            raise ValueError("the paper has tables 1 to 8")
        return text

    @property
    def task_names(self) -> list[str]:
        return self.tasks.replace(",", " ").split()

    def wants(self, *tables: int) -> bool:
        return any(table in span for table in tables for span in parse_ranges(self.tables or ""))


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def as_options(values: Mapping[str, object]) -> list[str]:
    """Settings as they are typed on the command line."""
    return [option_name(k) if v is True else f"{option_name(k)}={v}" for k, v in values.items()]


def make_settings(values: Mapping[str, object]) -> Settings:
    return from_typed(Settings, values)


def from_typed(kind: type[Kind], values: Mapping[str, object]) -> Kind:
    """Settings from what a user typed."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = []
        for field, cause in describe(error):
            shown = "" if field == "server" else f" '{values[field]}'"  # it may hold a password
            faults.append(f"Bad {option_name(field)}{shown}: {cause[0].lower()}{cause[1:]}.")
        raise InputError(" ".join(faults)) from error


def parse_size(text: str) -> int:
    """Bytes. `24G` is how Slurm writes 24 GiB."""
    text = re.sub(r"(?i)([MGT])$", r"\1iB", text.strip())
    if not re.fullmatch(r"(?i)[0-9]{1,9}(\.[0-9]+)? ?[MGT]i?B", text):
        raise ValueError("should be a size with its unit, such as 24GB or 900MiB")
    return int(TypeAdapter(ByteSize).validate_python(text))


def parse_ranges(text: str) -> list[range]:
    """`100-199,4000` as sorted, merged ranges. Both ends are included."""
    spans = []
    for part in text.strip().strip(",").split(","):
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:[-–]\s*([0-9]+)\s*)?", part)
        if not match:
            raise ValueError(f"'{part}' is not a number or a range such as 100-199")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"the range {first}-{last} ends before it starts")
        spans.append((first, last + 1))
    merged: list[range] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(range(start, stop))
    return merged


def expand_ranges(text: str, count: int, setting: str) -> list[int]:
    """The numbers in `text`, which must all be below `count`."""
    spans = parse_ranges(text)
    if spans[-1].stop > count:
        raise InputError(
            f"{option_name(setting)} goes up to {spans[-1][-1]}, "
            f"but this model has only 0 to {count - 1}."
        )
    return [number for span in spans for number in span]
