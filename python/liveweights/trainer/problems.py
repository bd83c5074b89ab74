"""Every way in which a trainer's tensors do not fit a manifest, each with its likely cause."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from liveweights.core.manifest import Manifest, is_plain_float
from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused, printable
from liveweights.gather.quantize import Quantizers

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_VOCABULARY = re.compile(r"embed_tokens|word_embeddings|lm_head|embed_out|\bwte\b")
_HEAD = re.compile(r"(?<![^.])(v_head|value_head|score|classifier)\.")
_TOWER = re.compile(r".*?(?<![^.])(visual|vision_tower|vision_model|audio_tower)\.")
_PREFIX_PARTS = 4
_UNKNOWN, _MISSING = "not in the served model", "missing"


class Problem(NamedTuple):
    """Something for which a publish would be refused."""

    kind: str
    """The `kind` of that refusal."""
    name: str
    """A tensor, a field of the config or a server's URL. Empty if it is about the whole model."""
    message: str
    cause: str = ""
    """The likely one, where a pattern shows."""


def lines_of(problems: Iterable[Problem]) -> list[str]:
    """A line for all problems that have one cause, or whose names differ only in their numbers."""
    groups = defaultdict(list)
    for kind, name, message, cause in problems:
        groups[kind, message, cause, "" if cause else _NUMBER.sub("*", name)].append(name)
    lines = []
    for (kind, message, cause, _), (first, *others) in groups.items():
        names = f"{first} and {len(others):,} like it" if others else first
        text = ": ".join(filter(None, [f"[{kind}] {names}".strip(), message.removesuffix(".")]))
        lines.append(printable(f"{text}. {f'Likely cause: {cause}.' if cause else ''}".strip()))
    return lines


def find(manifest: Manifest, given: Mapping[str, Spec], *, partial: bool) -> list[Problem]:
    """`given` has the checkpoint's layout, and is not yet quantized."""
    quantizers, problems, sent, unknown = Quantizers.of(manifest), [], set[str](), []
    for name, spec in given.items():
        if not (parts := quantizers.plain.parts(name)):
            unknown += [name] * (name not in manifest.ignored)
            continue
        try:
            manifest.check(outputs := quantizers.specs({name: spec}))
            sent.update(part for output in outputs for part in manifest.parts(output))
        except UpdateRefused as refusal:
            cause = _why_unlike(name, spec, quantizers.plain.spec(name) or spec, refusal.kind)
            problems.append(Problem(refusal.kind, name, str(refusal).removeprefix(f"{name}: "), cause))
            sent.update(parts, *(quantizers.by_name[part].outputs for part in parts if part in quantizers.by_name))
    if partial:
        alone = (name for name, scales in manifest.scales.items() if name in sent and not sent.issuperset(scales))
        problems += (Problem(Kind.INCOMPLETE, name, "comes without its scale") for name in alone)
    if not manifest.strict:
        return problems
    absent = [name for name in manifest.specs if name not in sent]
    missing = [name for name in absent if name in manifest.required and not partial]
    causes = dict(_why_unmatched(unknown, absent, missing, sent))
    problems += (Problem(Kind.NAME, name, _UNKNOWN, causes.get(name, "")) for name in unknown)
    return problems + [Problem(Kind.INCOMPLETE, name, _MISSING, causes.get(name, "")) for name in missing]


def _why_unlike(name: str, got: Spec, expected: Spec, kind: str) -> str:
    if kind == Kind.DTYPE:
        return "the trainer's weights are quantized, and the server's not so" if not is_plain_float(got) else ""
    if len(got.shape) != len(expected.shape):
        return "a flattened shard, as in a state dict under FSDP1 or ZeRO-3" if len(got.shape) == 1 else ""
    if _VOCABULARY.search(name) and got.shape[1:] == expected.shape[1:]:
        return f"a resized or padded vocabulary, of {got.shape[0]} tokens where the server has {expected.shape[0]}"
    if got.shape == (*expected.shape[:-2], *reversed(expected.shape[-2:])):
        return "the weight is transposed"
    unlike = [(ours, theirs) for ours, theirs in zip(got.shape, expected.shape, strict=True) if ours != theirs]
    if len(unlike) == 1 and unlike[0][0] and unlike[0][1] % unlike[0][0] == 0:
        return "one rank's shard of a tensor-parallel weight, or a model of another size"
    return ""


def _why_unmatched(
    unknown: list[str], absent: list[str], missing: list[str], sent: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Causes for unknown and for missing names, the surest last."""
    repeated = {_NUMBER.sub("*", name) for name in sent}
    for name in (*unknown, *missing):
        if _NUMBER.sub("*", name) in repeated:
            yield name, "another number of layers or experts, or only one pipeline stage"
    for name in unknown:
        if head := _HEAD.search(name):
            yield name, f"a value or reward head. Leave it out with keep=lambda name: {head[0]!r} not in name"
        elif "_scale" in name.rpartition(".")[2]:
            yield name, "the trainer's weights are quantized, and the server's not so"
    for name in missing:
        if tower := _TOWER.match(name):
            yield name, f"a tower that is not trained. Say so with frozen=[{tower[0]!r}]"
    ours, theirs = (
        {name.partition(".experts.")[0] for name in each if ".experts." in name} for each in (unknown, absent)
    )
    for name in (*unknown, *missing):
        module, is_expert, _ = name.partition(".experts.")
        if is_expert and module in ours and module in theirs:
            yield name, "experts are fused on one side and one by one on the other, in a form that is not converted"
    by_ending = {ending: (prefix, name) for name in absent for prefix, ending in _cuts(name)}
    for name in unknown:
        for prefix, ending in _cuts(name):
            if ending in by_ending:
                wanted, match = by_ending[ending]
                cause = f"the prefix {prefix!r} where the server has {wanted!r}. Change it with rename="
                yield from ((name, cause), (match, cause))
                break


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Into a prefix without numbers and the rest, which still names a module, the shortest prefix first."""
    parts = name.split(".")
    for count in range(min(_PREFIX_PARTS + 1, len(parts) - 1)):
        if count and parts[count - 1].isdigit():
            return
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
