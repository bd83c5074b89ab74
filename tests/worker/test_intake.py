import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Patch, Piece, Spec
from liveweights.errors import UpdateRefused
from liveweights.protocol import ManifestInfo
from liveweights.worker.intake import Intake
from liveweights.worker.waiting import Waiting
from tests.worker.world import pieces

BF16 = torch.bfloat16
Q, K, V, QKV = (f"layer.{name}_proj.weight" for name in ("q", "k", "v", "qkv"))
SPECS = {
    Q: Spec((4, 3), BF16),
    K: Spec((2, 3), BF16),
    V: Spec((2, 3), BF16),
    "embed": Spec((5, 3), BF16),
    "fp8": Spec((2,), torch.float8_e4m3fn),
    "index": Spec((2,), torch.int32),
}
FIELDS = {
    "specs": SPECS,
    "optional": frozenset(["index"]),
    "ignored": frozenset(["freq"]),
    "aliases": {"head": "embed"},
}
MANIFEST = Manifest(**FIELDS)


def refusal(action, *arguments):
    with pytest.raises(UpdateRefused) as raised:
        action(*arguments)
    return raised.value.kind, str(raised.value)


def piece(name, start=0, stop=None, shape=None, value=1.0):
    shape = shape or MANIFEST.spec(name).shape
    return Piece(name, shape, start, torch.full(shape, value, dtype=BF16).view(-1)[start:stop])


@pytest.mark.parametrize(
    ("name", "spec", "kind", "words"),
    [
        (Q, Spec((8, 3), BF16), "shape", "expected shape (4, 3), got (8, 3)"),
        (Q, Spec((12,), BF16), "shape", "got (12,)"),
        (QKV, Spec((4, 3), BF16), "shape", "expected shape (8, 3)"),
        ("head", Spec((4, 3), BF16), "shape", "expected shape (5, 3)"),
        (Q, Spec((4, 3), torch.int16), "dtype", "expected dtype bfloat16, got int16"),
        (Q, Spec((4, 3), torch.float8_e4m3fn), "dtype", "got float8_e4m3fn"),
        (Q, Spec((4, 3), torch.complex64), "dtype", "got complex64"),
        ("fp8", Spec((2,), BF16), "dtype", "expected dtype float8_e4m3fn"),
        ("index", Spec((2,), torch.int64), "dtype", "expected dtype int32"),
        (f"policy.{K}", SPECS[K], "name", f"nearest: {K}"),
        ("layer.gate_up_proj.weight", SPECS[K], "name", "Not in the model"),
    ],
)
def test_a_refusal_names_the_tensor_and_what_was_expected(name, spec, kind, words):
    got_kind, message = refusal(MANIFEST.check, {name: spec})
    assert got_kind == kind
    assert name in message
    assert words in message


def test_other_floats_aliases_fused_and_ignored_names_are_taken():
    tensors = {QKV: torch.ones(8, 3), "head": torch.ones(5, 3).double(), "freq": torch.ones(9)}
    intake = Intake(MANIFEST)
    accepted = intake.accept([Piece.whole(*pair) for pair in tensors.items()])
    assert [(each.name, intake.cast(each).spec) for each in accepted] == [(n, SPECS[n]) for n in (Q, K, V, "embed")]
    assert intake.ignored == {"freq"}
    assert refusal(intake.manifest.check_complete, {piece.name for piece in accepted})[1].startswith(
        "1 of 5 tensors are missing: fp8."
    )


def test_a_lenient_manifest_warns_of_names_and_still_refuses_shapes(caplog):
    lenient = Manifest(**FIELDS, strict=False)
    intake = Intake(lenient)
    assert [each.name for each in intake.accept([piece("new", shape=(2,))])] == ["new"]
    intake.finish()
    intake.manifest.check_complete([])
    assert "Not in the model: new" in caplog.text
    assert "5 of 5 tensors are missing" in caplog.text
    assert refusal(lenient.check, {Q: SPECS[K]})[0] == "shape"


def test_a_manifest_crosses_the_wire():
    again = Manifest.from_wire(msgspec.json.decode(msgspec.json.encode(MANIFEST.to_wire()), type=ManifestInfo))
    assert again == MANIFEST
    assert again.fingerprint == MANIFEST.fingerprint != Manifest(specs=SPECS).fingerprint


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 24))
def test_a_fused_tensor_splits_alike_however_it_is_cut(length):
    fused, intake, waiting = torch.arange(24, dtype=BF16).view(8, 3), Intake(MANIFEST), Waiting()
    for bucket in pieces({QKV: fused}, length):
        for part in intake.accept(bucket):
            waiting.add(part)
    expected = [(Q, fused[:4].tolist()), (K, fused[4:6].tolist()), (V, fused[6:].tolist())]
    assert [(name, tensor.tolist()) for name, tensor in waiting.tensors.items()] == expected
    assert [(name, tensor.tolist()) for name, tensor in MANIFEST.split(QKV, fused)] == expected


@pytest.mark.parametrize(
    "buckets",
    [
        [[piece(Q, 3)]],
        [[piece(Q, 0, 4)], [piece(Q, 5)]],
        [[piece(Q, 0, 4)], [piece(Q, 3)]],
        [[piece(Q, 0, 4)], [piece(Q, 4, shape=(3, 4))]],
        [[Piece(Q, (4, 3), 0, torch.ones(13))]],
        [[piece(Q, shape=(8, 3)), piece(Q)]],
        [[piece(Q, 0, 4)], [piece(Q, 4), piece(Q, shape=(1, 3))]],
    ],
    ids=["no start", "gap", "overlap", "reshaped", "too long", "twice", "again after its end"],
)
def test_pieces_that_do_not_make_up_their_tensor_are_refused(buckets):
    intake = Intake(MANIFEST)
    kind, message = refusal(lambda: [intake.accept(bucket) for bucket in buckets])
    assert kind == "shape"
    assert Q in message


def test_a_tensor_may_start_again_but_not_stay_unfinished():
    intake = Intake(MANIFEST)
    intake.accept([piece(Q, 0, 4)])
    assert refusal(intake.finish) == ("incomplete", f"The update ended in the middle of {Q}.")
    intake.accept([piece(Q)])
    intake.finish()


@pytest.mark.parametrize("names", [("embed", "head"), ("head", "embed")])
def test_tied_tensors_must_be_equal_once_cast(names):
    values = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    intake = Intake(MANIFEST)
    buckets = (*pieces({names[0]: values}, 4), *pieces({names[1]: values.bfloat16()}, 7))
    assert {piece.name for bucket in buckets for piece in intake.accept(bucket)} == {"embed"}
    values[4, 2] += 1
    assert refusal(intake.accept, [Piece.whole(names[1], values)])[0] == "tied"


@pytest.mark.parametrize("patch", [Patch(QKV, Spec((8, 3), BF16), b""), Patch(Q, Spec((4, 3), torch.float32), b"")])
def test_a_delta_is_neither_split_nor_cast(patch):
    assert refusal(Intake(MANIFEST).accept, [patch])[0] == "base"
