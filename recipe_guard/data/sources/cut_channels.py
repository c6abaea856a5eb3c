"""Which channels of a lhotse cut hold its utterance."""

from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.common.files import Json
from recipe_guard.data.foreign_cuts import parts


def channels_of(manifest: Json) -> list[int]:
    """Of a cut or a supervision."""
    channel = manifest.get("channel", 0)
    return channel if isinstance(channel, list) else [channel]


def is_mixed_down(cut: Json) -> bool:
    return any(len(channels_of(part)) > 1 for part in parts(cut))


def no_such_channel(channel: int | None) -> Verdict:
    return rejected("no_such_channel", f"is on channel {channel}, which its recording lacks. Channels count from 0.")


def follow_supervision(cut: Json) -> Verdict | None:
    """Narrow a cut of one supervision to the channels which that names, such as one side of a call."""
    for part in parts(cut):
        if not (recording := part.get("recording")) or not part.get("supervisions"):
            continue
        held, named = channels_of(part), channels_of(part["supervisions"][0])
        recorded = {channel for source in recording["sources"] for channel in source["channels"]}
        if set(named) < set(held):
            _narrow(cut, part, named)
        elif len(recorded) > 1 and set(named).isdisjoint(held):
            detail = f"has its supervision on channel {named[0]}, but its cut on channel {held[0]}. Make them agree."
            return rejected("bad_cut", detail)
    return None


def choose_channel(cut: Json, number: int) -> Verdict | None:
    """Apply --channel to the parts of a cut that name none."""
    for part in parts(cut):
        held, recording = channels_of(part), part.get("recording") or {}
        names_one = len(held) == 1 and (held != [0] or len(recording.get("channel_ids") or held) > 1)
        if len(held) > max(number, 1):
            _narrow(cut, part, [held[number]])
        elif number >= len(held) and not names_one and part.get("supervisions"):
            return no_such_channel(number)
    return None


def _narrow(cut: Json, part: Json, channels: list[int]) -> None:
    channel, kind = (channels[0], "MonoCut") if len(channels) == 1 else (channels, "MultiCut")
    part.pop("features", None)  # they are those of all its channels
    supervisions = [supervision | {"channel": channel} for supervision in part.get("supervisions", [])]
    part |= {"type": kind, "channel": channel, "supervisions": supervisions}
    _retype_tracks(cut)


def _retype_tracks(cut: Json) -> None:
    """lhotse reads the type of a mixed cut's part from its track."""
    for track in cut.get("tracks", []):
        track["type"] = track["cut"].get("type", track["type"])
        _retype_tracks(track["cut"])
