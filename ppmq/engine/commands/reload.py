"""RELOAD, which takes up an edited config file."""

from ppmq.config.errors import ConfigError
from ppmq.config.settings import Settings
from ppmq.engine.commands.request import LongReply, Request, Step
from ppmq.engine.state import State
from ppmq.protocol.errors import Code, Refused, quoted


def reload(request: Request) -> Step:
    request.require_admin()
    state, frame = request.state, request.frame
    if frame.messages or frame.acks:
        raise Refused(Code.INVALID, "RELOAD takes a frame of its own, without messages or acks")

    def step() -> LongReply:
        """Unlike other steps, this may still refuse, since reading the file can take several turns."""
        state.host.begin_reload()
        try:
            while (edit := state.host.poll_reload()) is None:
                yield
        except ConfigError as error:
            raise Refused(Code.INVALID, str(error)) from None
        _check_new_topics(state, edit.settings)
        if not frame.dry_run:
            request.log_action()
            for client in edit.apply():
                state.workers.apply_rights(client)
                state.watchers.apply_rights(client)
                state.system_topics.apply_rights(client)
            state.configure(edit.settings)
        return {"changes": edit.changes, "restart": edit.restart, "warnings": edit.warnings}

    return step


def _check_new_topics(state: State, settings: Settings) -> None:
    topics = state.catalog.topics
    for topic in settings.topics:
        for other in () if topics.get(topic.name) else topics.nested_with(topic.name):
            raise Refused(
                Code.CONFLICT,
                f"new topic {quoted(topic.name)} would share addresses with topic {quoted(other)}; "
                "delete that one first",
            )
