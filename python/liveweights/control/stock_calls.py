"""Which transaction a call of SGLang's own ("stock") weight routes belongs to. It has no id, so order must tell.

/begin_weight_update, buckets, /end_weight_update     one transaction
/pause_generation, buckets, /continue_generation      one transaction, which its first bucket opens
any other bucket, folder or IPC exchange              a transaction of its own

A transaction under a pause is dropped if tensors are missing and something went wrong: some were refused and not sent
again, the sender was silent past the timeout, or someone else continued. Otherwise it commits, even if it is partial.
"""

import asyncio

from liveweights import ops
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.control.session import Pause, Session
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
        """Stock calls that come at the same time wait for each other, as they do without the plugin."""
        self._session: Session | None = None
        self._role_named_at_begin: Role | None = None
        self._pause = Pause()

    @property
    def session(self) -> Session | None:
        """The open session, or a failed one that no end, new begin or new pause has cleared yet."""
        session = self._session
        return session if session and (session.error or session.phase is not Phase.COMMITTED) else None

    @property
    def pause_session(self) -> Session | None:
        """The session under a pause, while it can still commit."""
        session = self.session
        return session if session and session.framing is Framing.PAUSE and not session.error else None

    async def begin(self, role: Role | None, client: str) -> None:
        """With no `role`, the first bucket chooses: the draft if it says so, and else the target."""
        await self._make_way()
        await self._open(Framing.BEGIN, role or "target", client)
        self._role_named_at_begin = role

    async def bucket(self, source: ops.Source, role: Role | None, asked: ops.Commit, client: str) -> Session | None:
        """Take one call's tensors. Returns the session that they were staged in, or None if they were committed."""
        is_part = isinstance(source, ops.Part)
        try:
            _check_label(asked.version)
            session = await (self._session_for_part if is_part else self._session_for_whole)(source, role, client)
        except UpdateRefused as error:
            await self.refuse(source, error, client)
            raise
        if session:
            await session.stage(source, asked)
        else:
            writing = Writing.UNFRAMED if is_part else Writing.SHADOW
            alone = ServerTransaction(
                owner=client, framing=Framing.CALL, writing=writing, role=role or "target", commit=asked
            )
            await self._coordinator.run(alone, source, PublishOptions(partial=is_part))
        return session

    async def refuse(self, source: ops.Source | None, error: UpdateRefused, client: str) -> None:
        """For a call that is refused before it gets to the schedulers. `source` is None if it could not be read."""
        if isinstance(source, ops.Part | ops.IpcSource):
            await self._replicas.call(ops.Discard(source))
        session, is_part = self.session, isinstance(source, ops.Part | None)
        if not session and is_part and self._replicas.link.paused:
            self._pause.refused.append(source if isinstance(source, ops.BucketSource) else None)
        if not session or error.kind == Kind.BUSY:
            return
        # A refused bucket counts against any session, and a refused folder only against its own client's begin.
        if is_part or (session.framing is Framing.BEGIN and client == session.owner):
            await session.refuse(source, str(error))

    async def relabel(self, version: str) -> None:
        """Change the version label: at the commit of an open update that it may be meant for, and else at once."""
        _check_label(version)
        session, other = self.session, self._coordinator.current
        if session and (other is None or other is session):
            session.refuse_if_over()
            session.commit.version = version
            return
        if other and other.role == "target" and not other.adapter and other.commit.version in (None, version):
            async with self._coordinator.lock:  # Its commit may be on its way to the schedulers.
                other.require_alive()
                other.commit.version = version
            if other.phase is not Phase.COMMITTED:
                return
        if self._replicas.link.paused and self._pause.label_before is None:
            self._pause.label_before = (await self._replicas.state()).models["target"].version
        await self._set_label(version)

    async def end(self, adopts: bool = True, version: str | None = None) -> None:
        """Commit a begin's session. If no bucket came, `adopts` takes its sender to have written all directly."""
        _check_label(version)
        if (session := self.session) is None or self.pause_session:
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
            await self._coordinator.abort(session, "It was aborted.")
        self._session = None

    async def decide(self) -> None:
        """Commit or drop the session under a pause, for a call that reads or releases weights. Takes the lock."""
        if (session := self.pause_session) and (session.buckets or self.lock.locked()):
            async with self.lock:
                await self._decide()

    async def make_way(self) -> None:
        """Before another update or a rollback, decide it if it is complete or had a bucket refused. Takes the lock."""
        if self.pause_session:
            async with self.lock:
                await self._make_way()

    async def commit_if_complete(self) -> None:
        """Commit the session under a pause if no tensor is missing and no call is running. Takes the lock."""
        if (session := self.pause_session) and not (session.gaps.missing or self.lock.locked()):
            await self.decide()

    async def new_pause(self, client: str) -> None:
        """A sender starts over, or a new one has come. Takes the lock."""
        await self.commit_if_complete()
        if session := self.pause_session:
            session.has_new_sender = True
            return
        self._pause = Pause(client=client, last=self._coordinator.last)
        if self.session and self.session.error:
            self._session = None

    async def end_pause(self, client: str) -> str | None:
        """Decide the session under the pause. Returns why it was dropped, unless that is known. Takes the lock."""
        session: Session | None
        if self.pause_session:
            async with self.lock:
                if (session := self.pause_session) and session.gaps.missing and not self._is_senders(session, client):
                    await self._coordinator.abort(session, "It was incomplete when another client continued.")
                await self._decide()
        if not (session := self.session) or session.framing is not Framing.PAUSE or self.pause_session:
            return None
        is_known = session.informed & {client, session.owner} or not session.buckets
        session.informed.add(client)
        if self._is_senders(session, client):  # After anyone else's continue, the sender may still be sending.
            self._session = None
        label = "" if session.commit.version is None else f' to version "{session.commit.version}"'
        dropped = f"The update{label} was dropped after {session.buckets} of its buckets. {session.error}"
        return None if is_known else dropped

    def _is_senders(self, session: Session, client: str) -> bool:
        """A trainer may pause and continue through another HTTP library than it sends with, or in process."""
        return client in (session.owner, self._pause.client)

    async def _session_for_part(self, source: ops.Source, role: Role | None, client: str) -> Session | None:
        state = await self._replicas.state()
        is_custom = isinstance(source, ops.TensorSource) and source.load_format in state.custom_loaders
        # A custom loader writes in place, and a transaction is for one role.
        if (session := self.pause_session) and (is_custom or (role or "target") != session.role):
            await self._decide()
        if session := self.session:
            session.refuse_if_over()
            await self._choose_role(session, role)
            return session
        if is_custom or not self._replicas.link.paused or await self._coordinator.writes_in_place(role or "target"):
            return None
        return await self._open_under_pause(role or "target", client)

    async def _open_under_pause(self, role: Role, client: str) -> Session | None:
        self._coordinator.require_idle()
        try:
            session = await self._open(Framing.PAUSE, role, client)
        except UpdateRefused:  # As with no room for a shadow. Writing in place will raise any other error again.
            return None
        pause, self._pause = self._pause, Pause(client=self._pause.client)
        for source in pause.refused:
            await session.refuse(source)
        # A label that came ahead of the buckets is theirs, and must not stay on the old weights if they are dropped.
        if pause.label_before is not None and pause.last is self._coordinator.last and role == "target":
            session.commit.version = (await self._replicas.state()).models["target"].version
            await self._set_label(pause.label_before)
        return session

    async def _session_for_whole(self, source: ops.Source, role: Role | None, client: str) -> Session | None:
        if (session := self.pause_session) and client == session.owner and (role or "target") != session.role:
            await self._decide()
        await self._make_way()
        session = self.session
        if session is None or session.framing is Framing.PAUSE:
            return None
        # A whole model is safe to take by itself after another client's failure, or after an abort. But the owner's
        # may be a late one that was meant for the draft.
        if session.error and (client != session.owner or (session.informed and session.role == "target")):
            return None
        session.refuse_if_over()
        if client != session.owner:
            raise session.busy()
        await self._choose_role(session, role)
        if isinstance(source, DiskSource):
            # A folder must hold the whole model, though the transaction need not.
            manifest = Manifest.from_wire(await self._replicas.manifest(session.role))
            specs = (await asyncio.to_thread(Checkpoint, source.path)).specs
            manifest.check(specs)
            manifest.check_complete(specs)
            # No client sends buckets only to overwrite them all, so this folder comes from another client.
            if session.buckets and not session.last_was_whole:
                raise session.busy()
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
        if self._role_named_at_begin or session.buckets:
            raise Conflict(
                f"The open transaction is for the {session.role}, and this bucket is for the {role}. "
                "Give each its own begin and end."
            )
        session.role = role
        await session.open(ops.Abort())  # Start again on the schedulers, for the other model.

    async def _decide(self) -> None:
        if session := self.pause_session:
            await session.decide()
            if not session.buckets:  # Nothing was accepted, so nothing is lost, and no bucket can be late.
                self._session = None

    async def _set_label(self, version: str) -> None:
        await self._replicas.call(ops.Relabel(version))
        self._replicas.link.switched(version, None)

    async def _make_way(self) -> None:
        if (session := self.pause_session) and (session.gaps.owed or not session.gaps.missing):
            await self._decide()


def _check_label(version: str | None) -> None:
    if version is not None and len(version) > MAX_LABEL:
        message = f"weight_version has at most {MAX_LABEL} characters, and this one has {len(version)}."
        raise UpdateRefused(message, Kind.LIMIT)
