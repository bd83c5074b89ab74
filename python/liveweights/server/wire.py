"""The two messages that the plugin adds to SGLang's ZMQ sockets."""

from sglang.srt.managers.io_struct import BaseReq

from liveweights.ops import AnyOp, Outcome


class LiveWeightsReqInput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    ops: list[AnyOp]


class LiveWeightsReqOutput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    outcome: Outcome
