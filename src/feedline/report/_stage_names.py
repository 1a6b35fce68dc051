"""Names for the report that tell apart stages with the same label."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

_MOST_PARTS = 8  # the parts of a longer `concat` or `mix` are reported together


class ReportedStage(Protocol):
    """It may have `children`, the stages that it draws from, and `names` for them."""

    @property
    def label(self) -> str: ...

    def describe(self, sample: int) -> str: ...


class StageName(NamedTuple):
    step: str  # the label, numbered where it recurs on one sample's way: "transform `<lambda>` #2"
    branch: str = ""  # where several branches of the recipe have that step

    def __str__(self) -> str:
        return f"{self.step} ({self.branch})" if self.branch else self.step


OTHER = StageName("other")


def stage_names(stages: Mapping[int, ReportedStage]) -> dict[int, StageName]:
    """By the stages' numbers. Those that get the same name are to be counted as one."""
    branches: dict[int, dict[str, None]] = defaultdict(dict)  # one stage may serve several
    ordinals: dict[int, int] = {}

    def visit(stage: ReportedStage, path: tuple[str, ...]) -> Counter[str]:
        """Returns the most times that each label occurs on a way up to here."""
        seen: Counter[str] = Counter()
        for name, child in _branches(stage):
            seen |= visit(child, (*path, name) if name else path)
        if stage.label != "reading" or not _children(stage):  # a stage that only passes ids on keeps that label
            seen[stage.label] += 1
            ordinals[id(stage)] = seen[stage.label]
            branches[id(stage)][" / ".join(path)] = None
        return seen

    inner = {id(child) for stage in stages.values() for child in _children(stage)}
    counts: Counter[str] = Counter()
    for root in (stage for stage in stages.values() if id(stage) not in inner):
        counts |= visit(root, ())
    names = {
        number: StageName(
            f"{stage.label} #{ordinals[id(stage)]}" if counts[stage.label] > 1 else stage.label,
            ", ".join(filter(None, branches[id(stage)])),
        )
        for number, stage in stages.items()
        if id(stage) in ordinals
    }
    rivals = Counter(name.step for name in set(names.values()))
    return {number: name if rivals[name.step] > 1 else StageName(name.step) for number, name in names.items()}


def _children(stage: ReportedStage) -> Sequence[ReportedStage]:
    return getattr(stage, "children", ())


def _branches(stage: ReportedStage) -> Iterator[tuple[str, ReportedStage]]:
    children = _children(stage)
    numbered = [f"part {i + 1}" if 1 < len(children) <= _MOST_PARTS else "" for i in range(len(children))]
    return zip(getattr(stage, "names", numbered), children, strict=True)
