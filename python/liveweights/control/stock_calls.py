"""Which transaction each stock call belongs to. Its request carries no id, so only the order of calls can say.

/begin_weight_update, buckets, /end_weight_update     one transaction
/pause_generation, buckets, /continue_generation      one transaction, which its first bucket opens
any other bucket, folder or IPC exchange              a transaction of its own
"""

import asyncio

from liveweights import ops
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.control.session import Session
from liveweights.core.manifest import Manifest
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.protocol import MAX_LABEL, DiskSource, PublishOptions, Role
from liveweights.states import Framing, Phase, Writing
from liveweights.transport.disk import Checkpoint


class StockCalls:
    """Owns the stock clients' one `Session`, and keeps one that has failed, in order to refuse its late buckets.

    It runs on the front end's event loop. Callers hold `lock`, except where a method says that it takes it.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._replicas = coordinator, coordinator.replicas
        self.lock = asyncio.Lock()
        """Stock queues calls that come at the same time, where a second `Publisher` is refused."""
        self._session: Session | None = None
        self._selector: Role | None = None

    @property
    def session(self) -> Session | None:
        """The open one, or one that has failed and has had no end, new begin or new pause since."""
        session = self._session
        return session if session and (session.error or session.phase is not Phase.COMMITTED) else None

    @property
    def paused(self) -> Session | None:
        """The session under a pause, while it can still commit."""
        session = self.session
        return session if session and session.framing is Framing.PAUSE and not session.error else None

    async def begin(self, role: Role | None, client: str) -> None:
        """With no `role`, the first bucket chooses: the draft if it says so, and else the target."""
        await self._make_way()
        await self._open(Framing.BEGIN, role or "target", client)
        self._selector = role

    async def bucket(self, source: ops.Source, role: Role | None, wishes: ops.Commit, client: str) -> Session | None:
        """Returns the session in which it waits, or None once it is served. `role` is None if the call names none."""
        is_part = isinstance(source, ops.Part)
        try:
            _check_label(wishes.version)
            session = await (self._session_for_part if is_part else self._session_for_whole)(source, role, client)
        except UpdateRefused as error:
            await self.refuse(source, error, client)
            raise
        if session:
            await session.stage(source, wishes)
        else:
            writing = Writing.UNFRAMED if is_part else Writing.SHADOW
            alone = ServerTransaction(
                owner=client, framing=Framing.CALL, writing=writing, role=role or "target", commit=wishes
            )
            await self._coordinator.run(alone, source, PublishOptions(partial=is_part))
        return session

    async def refuse(self, source: ops.Source | None, error: UpdateRefused, client: str) -> None:
        """For a call that is refused before it gets to the schedulers. `source` is None if it could not be read."""
        if isinstance(source, ops.BucketSource | ops.IpcSource):
            await self._replicas.call(ops.Discard(source))
        if not (session := self.session) or error.kind == Kind.BUSY:
            return
        if isinstance(source, ops.Part | None) or (session.framing is Framing.BEGIN and client == session.owner):
            await session.refuse(source, error)

    async def relabel(self, version: str) -> None:
        """A label that may be meant for staged weights waits for their commit."""
        _check_label(version)
        session, other = self.session, self._coordinator.current
        if session and (other is None or other is session):
            session.refuse_if_over()
            session.commit.version = version
            return
        if other and other.role == "target" and other.commit.version in (None, version):
            async with self._coordinator.lock:  # Its commit may be on its way to the schedulers.
                other.require_alive()
                other.commit.version = version
            if other.phase is not Phase.COMMITTED:
                return
        await self._replicas.call(ops.Relabel(version))
        self._replicas.link.switched(version, None)

    async def end(self, adopts: bool = True, version: str | None = None) -> None:
        """`adopts` is that of `ops.Vote`."""
        _check_label(version)
        if (session := self.session) is None or self.paused:
            raise Conflict("No transaction is open. Call /begin_weight_update first.")
        try:
            if session.error:
                message = f"The transaction is over. {session.error} Call /begin_weight_update to start again."
                raise Conflict(message, Kind.ABORTED)
            session.commit.version = session.commit.version if version is None else version
            await session.end(adopts)
        finally:
            self._session = None

    async def end_with_abort(self) -> None:
        """The sender itself gives up, so no late buckets will come."""
        if session := self.session:
            await self._coordinator.drop(session, "It was aborted.")
        self._session = None

    async def decide(self) -> None:
        """Commit or drop the session under a pause, for a call that reads or releases weights. Takes the lock."""
        if self.paused:
            async with self.lock:
                await self._decide()

    async def make_way(self) -> None:
        """The same for another update or a rollback, but not while its sender may have more to send. Takes the lock."""
        if self.paused:
            async with self.lock:
                await self._make_way()

    async def commit_if_complete(self) -> None:
        """The same for a caller that must neither wait for a bucket nor cut an update short. Takes the lock."""
        if (session := self.paused) and not (session.gaps.missing or self.lock.locked()):
            await self.decide()

    async def new_pause(self) -> None:
        """A sender starts over, or a new one has come. Takes the lock."""
        await self.commit_if_complete()
        if (session := self.session) and session.error:
            self._session = None

    async def end_pause(self, client: str) -> str | None:
        """Decide the session under the pause. Says why it was dropped, if no reply has yet. Takes the lock."""
        await self.decide()
        if not (session := self.session) or session.framing is not Framing.PAUSE or self.paused:
            return None
        self._session = None
        if session.told & {client, session.owner} or not session.buckets:
            return None
        label = "" if session.commit.version is None else f' to version "{session.commit.version}"'
        return f"The update{label} was dropped after {session.buckets} of its buckets. {session.error}"

    async def _session_for_part(self, source: ops.Source, role: Role | None, client: str) -> Session | None:
        state = await self._replicas.state()
        is_custom = isinstance(source, ops.TensorSource) and source.load_format in state.custom_loaders
        # A custom loader writes in place, and a transaction is for one role.
        if (session := self.paused) and (is_custom or (role or "target") != session.role):
            await self._decide()
        if session := self.session:
            session.refuse_if_over()
            await self._choose_role(session, role)
            return session
        if is_custom or not self._replicas.link.paused or await self._coordinator.writes_in_place(role or "target"):
            return None
        try:
            return await self._open(Framing.PAUSE, role or "target", client)
        except UpdateRefused:  # Without room for a shadow the bucket goes in place. Any other cause refuses it there.
            return None

    async def _session_for_whole(self, source: ops.Source, role: Role | None, client: str) -> Session | None:
        await self._make_way()
        session = self.session
        if session is None or session.framing is Framing.PAUSE or (session.told and session.role == "target"):
            return None
        session.refuse_if_over()
        if client != session.owner:
            self._coordinator.require_idle()
        await self._choose_role(session, role)
        if isinstance(source, DiskSource):
            # The transaction may be partial, but a checkpoint may not.
            manifest = Manifest.from_wire(await self._replicas.manifest(session.role))
            specs = (await asyncio.to_thread(Checkpoint, source.path)).specs
            manifest.check(specs)
            manifest.check_complete(specs)
            # No client sends buckets only to overwrite them all, so this folder is another's.
            if session.buckets and not session.ends_whole:
                self._coordinator.require_idle()
        return session

    async def _open(self, framing: Framing, role: Role, client: str) -> Session:
        session = Session(self._coordinator, self.lock, framing, role, client)
        self._coordinator.reserve(session)
        self._session = session
        try:
            await session.open()
        except UpdateRefused:
            self._session = None
            raise
        return session

    async def _choose_role(self, session: Session, role: Role | None) -> None:
        if role is None or role == session.role:
            return
        if self._selector or session.buckets:
            raise Conflict(
                f"The open transaction is for the {session.role}, and this bucket is for the {role}. "
                "Give each its own begin and end."
            )
        session.role = role
        await session.open(ops.Abort())

    async def _decide(self) -> None:
        if session := self.paused:
            await session.decide()
            if not session.buckets:  # Nothing was accepted, so nothing is lost, and no bucket can be late.
                self._session = None

    async def _make_way(self) -> None:
        if (session := self.paused) and (session.gaps.owed or not session.gaps.missing):
            await self._decide()


def _check_label(version: str | None) -> None:
    if version is not None and len(version) > MAX_LABEL:
        message = f"weight_version has at most {MAX_LABEL} characters, and this one has {len(version)}."
        raise UpdateRefused(message, Kind.LIMIT)
