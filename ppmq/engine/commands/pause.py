"""PAUSE and RESUME, which stop and restart a queue's deliveries."""

from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.queue.queue import Queue
from ppmq.protocol.errors import Code, Refused, quoted


def pause(request: Request) -> Step:
    return _switch(request, True)


def resume(request: Request) -> Step:
    return _switch(request, False)


def _switch(request: Request, paused: bool) -> Step:
    request.require_admin()
    queues = _named(request)

    def step() -> Reply:
        listed = [
            {
                "topic": queue.topic_settings.name,
                "subscriber": queue.subscriber.name,
                "was_paused": queue.paused,
            }
            for queue in queues
        ]
        for queue in queues:
            queue.pause(paused)
        request.log_action()
        return {"queues": listed}

    return step


def _named(request: Request) -> list[Queue]:
    """Return the one queue that the frame names, or all those of its topic or of its subscriber."""
    frame = request.frame
    if frame.topic and frame.subscriber:
        return [request.queue()]
    if frame.subscriber:
        queues = request.catalog.queues_of(request.text("subscriber"))
        lack = f"subscriber {quoted(frame.subscriber)} has no queue"
    else:
        queues, lack = list(request.topic().queues.values()), f"topic {quoted(frame.topic)} has no subscriber"
    if not queues:
        raise Refused(Code.UNKNOWN_SUBSCRIBER, lack)
    return queues
