"""What `segment` and `label` share: reading long recordings, and writing the parts that are kept and left out."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Unusable, rejected
from recipe_guard.common.files import FORMAT_VERSION, Json, numbered_lines, write_json, write_jsonl
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.audio.waveform import Waveform, open_recording
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.sources.kaldi_dir import wav_scp_entry, write_kaldi_dir
from recipe_guard.data.sources.utterance import Utterance, as_id, judge_span

log = logging.getLogger(__name__)

LEFT_OUT = "left_out.jsonl"
LABELS = "labels.json"
_KALDI_FILES = ("wav.scp", "segments", "utt2spk", "spk2utt", "text")


def require_free(source: Path, out: Path) -> None:
    if out.resolve() == source.resolve():
        raise UsageError(f"{out} is the source, whose files would be written over. Name a new folder.")
    OutputFolder(out).check([*_KALDI_FILES, LEFT_OUT])


def with_audio(utterances: Sequence[Utterance], reading: ImportOptions) -> Iterator[tuple[Utterance, Waveform | None]]:
    """Each recording is decoded once. An utterance without a waveform has been rejected."""
    by_recording: dict[tuple[AudioSource, int | None], list[Utterance]] = defaultdict(list)
    for utterance in utterances:
        utterance.channel = reading.channel if utterance.channel is None else utterance.channel
        if utterance.audio and not utterance.is_rejected:
            by_recording[utterance.audio, utterance.channel].append(utterance)
        else:
            utterance.judge(rejected("no_audio", "is a cut that no line of wav.scp can describe. Save its audio."))
            yield utterance, None
    for (audio, channel), sharing in by_recording.items():
        with ExitStack() as stack:
            try:
                wav_scp_entry(audio)  # a name that the result cannot hold is refused before the work
                whole = stack.enter_context(open_recording(audio, channel, reading.audio))
            except Unusable as error:
                for utterance in sharing:
                    utterance.judge(rejected(error.code, error.detail, audio.source))
                    yield utterance, None
                continue
            for utterance in sharing:
                end = whole.seconds if utterance.end is None else utterance.end
                utterance.judge(judge_span(utterance.start, end, whole.seconds, reading.max_overrun, "recording"))
                utterance.confine(whole.seconds)
                yield utterance, None if utterance.is_rejected else whole.between(utterance.start, utterance.end)


class SegmentedCorpus:
    """A Kaldi directory in the making. A `whole` is a recording, or one of the source's own long segments."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.seconds = 0.0
        self.left_out: list[Json] = []
        self._segments: dict[str, str] = {}
        self._speakers: dict[str, str] = {}
        self._wav_scp: dict[str, str] = {}
        self._recording_ids: dict[AudioSource, str] = {}
        self.failures = 0

    def keep(self, whole: Utterance, start: float, end: float, text: str, id_suffix: str = "") -> None:
        """The times count from the start of the recording."""
        speaker = as_id(whole.speaker or whole.id)
        # Kaldi sorts by utterance and by speaker, and needs the two orders to agree.
        stem = as_id(whole.id if whole.id.startswith(speaker) else f"{speaker}-{whole.id}")
        name, channel = f"{stem}-{round(100 * start):07d}{id_suffix}", "" if whole.channel is None else whole.channel
        self._segments[name] = f"{self._recording_id(whole)} {start:.3f} {end:.3f} {channel}"
        self.texts[name], self._speakers[name] = text, speaker
        self.seconds += end - start

    def leave_out(self, whole: Utterance, code: str, facts: Json) -> None:
        row = {"format_version": FORMAT_VERSION, "id": whole.id, "source": whole.source, "code": code}
        self.left_out.append(row | facts)

    def reject(self, whole: Utterance) -> None:
        verdict = whole.verdict
        assert verdict
        log.error(f"{verdict.source or whole.source}: {whole.id} {verdict.detail}")
        self.leave_out(whole, verdict.code, {"text": whole.text, "detail": verdict.detail})
        self.failures += 1

    def write(self, out: Path, labels: Json | None = None) -> None:
        """`labels` says which model wrote the text, if one did."""
        if (self.failures or not self.texts) and (lost := _recordings_in(out) - self._wav_scp.keys()):
            raise RecipeError(
                f"This run would lose {some(sorted(lost))}, so the earlier result in {out} is left as it is. "
                "Mend the recordings or take them out of the source, or name a new folder."
            )
        by_speaker = defaultdict(list)
        for name, speaker in sorted(self._speakers.items()):
            by_speaker[speaker].append(name)
        spk2utt = {speaker: " ".join(names) for speaker, names in by_speaker.items()}
        tables = zip(_KALDI_FILES, (self._wav_scp, self._segments, self._speakers, spk2utt, self.texts), strict=True)
        # Without `text` it is no Kaldi directory, so old and new files are never read together.
        with OutputFolder(out).writing("segment", last="text") as staging:
            write_jsonl(staging / LEFT_OUT, self.left_out)
            write_kaldi_dir(staging, {name: sorted(table.items()) for name, table in tables})
            if labels:
                write_json(staging / LABELS, labels)

    def _recording_id(self, whole: Utterance) -> str:
        audio = whole.audio
        assert audio
        if audio not in self._recording_ids:
            is_free = whole.recording_id and whole.recording_id not in self._wav_scp
            name = self._recording_ids[audio] = as_id(whole.recording_id if is_free else whole.id)
            self._wav_scp[name] = wav_scp_entry(audio)
        return self._recording_ids[audio]


def _recordings_in(out: Path) -> set[str]:
    path = out / "wav.scp"
    return {line.split()[0].decode() for _, line in numbered_lines(path)} if path.exists() else set()
