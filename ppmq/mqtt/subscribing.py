"""Handles SUBSCRIBE and UNSUBSCRIBE."""

from ppmq.engine.mqtt_sessions.registry import Sessions
from ppmq.engine.mqtt_sessions.session import SHARE, Session, Subscription, without_share
from ppmq.mqtt.codec import packets, wire
from ppmq.mqtt.codec.packets import V5, SubscriptionRequest
from ppmq.mqtt.codec.reasons import PacketRejected, Reason, protocol_error
from ppmq.mqtt.encoder import PacketEncoder
from ppmq.mqtt.interface import ClientConnection
from ppmq.protocol.addresses import check_filter, covers, is_literal, overlaps
from ppmq.protocol.errors import Refused, quoted

_LEVELS = 32  # Levels are limited because each takes memory for as long as the subscription lasts.


def subscribe(
    sessions: Sessions, session: Session, encoder: PacketEncoder, connection: ClientConnection, body: bytes
) -> None:
    packet_id, identifier, requests = packets.subscribe(body, encoder.version)
    for request in requests:
        _check_form(request.filter)
    if any(request.no_local and request.filter.startswith(SHARE) for request in requests):
        raise protocol_error("a shared subscription may not have No Local")
    codes, cause = bytearray(), None
    for request in requests:
        try:
            if encoder.is_bridge:  # It could not ask for these options, which MQTT 3.1.1 lacks.
                request.no_local, request.retain_as_published = not request.filter.startswith(SHARE), True
            _subscribe(sessions, session, request, identifier)
            codes.append(request.qos)
        except PacketRejected as rejection:
            sessions.refusals[rejection.reason.name.lower()] += 1
            connection.warn(f"a subscription is refused: {(cause := rejection.cause)}")
            codes.append(rejection.reason if encoder.version == V5 else Reason.UNSPECIFIED_ERROR)
    if encoder.version == V5:
        encoder.send_explained(wire.SUBACK, packet_id.to_bytes(2), cause, bytes(codes))
    else:
        encoder.send(wire.SUBACK, packet_id.to_bytes(2) + codes)


def unsubscribe(sessions: Sessions, session: Session, encoder: PacketEncoder, body: bytes) -> None:
    packet_id, filters = packets.unsubscribe(body, encoder.version)
    for filter in filters:
        _check_form(filter)
    codes = bytes(
        0 if sessions.unsubscribe(session, each) else Reason.NO_SUBSCRIPTION_EXISTED for each in filters
    )
    encoder.send(wire.UNSUBACK, packet_id.to_bytes(2) + (b"\0" + codes if encoder.version == V5 else b""))


def _subscribe(sessions: Sessions, session: Session, request: SubscriptionRequest, identifier: int) -> None:
    """Subscribe to one filter.

    One that reaches beyond the user's rights is granted, and gets what those allow.
    """
    acl, shared = sessions.acl, request.filter.startswith(SHARE)
    limit_bytes = acl.settings.limits.key_bytes
    if len(request.filter.encode()) > limit_bytes or request.filter.count("/") >= _LEVELS:
        cause = f"a filter may have {_LEVELS} levels, and {limit_bytes} bytes (Limits.KeyBytes)"
        raise PacketRejected(Reason.TOPIC_FILTER_INVALID, cause)
    access, filter = acl.of(session), without_share(request.filter)
    if any(covers(denied, filter) for denied in access.deny):
        raise PacketRejected(Reason.UNSPECIFIED_ERROR, f"Deny bars {quoted(filter)}")
    dollar = filter.startswith("$")
    if not any(overlaps(f, filter) and f.startswith("$") == dollar for f in access.subscribe or ()):
        raise PacketRejected(Reason.NOT_AUTHORIZED, f"it may not subscribe to {quoted(filter)}")
    is_new = request.filter not in session.subscriptions
    replay = not shared and (request.retain_handling == 0 or (request.retain_handling == 1 and is_new))
    subscription = Subscription(request.qos, request.no_local, request.retain_as_published, identifier)
    try:
        sessions.subscribe(session, request.filter, subscription, replay)
    except Refused as refusal:
        raise PacketRejected(Reason.QUOTA_EXCEEDED, refusal.message) from None


def _check_form(filter: str) -> None:
    if filter.startswith(SHARE):
        name, slash, _ = filter.removeprefix(SHARE).partition("/")
        if not (name and slash and is_literal(name)):
            raise protocol_error(f"filter {quoted(filter)} is not like $share/name/filter")
    try:
        check_filter(without_share(filter))
    except ValueError as error:
        raise protocol_error(str(error)) from None
