"""A test set decoded twice: by the checkpoint from the prepared features, and by sherpa-onnx from the audio."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from recipe_guard.common.console import progress
from recipe_guard.common.faults import Unusable
from recipe_guard.common.files import Json, read_jsonl
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import open_cut
from recipe_guard.data.foreign_cuts import build_cut
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.options import METHODS, SearchOptions
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.record import Comparison, Difference
from recipe_guard.deploy.export.sherpa import SherpaProcess, Variant
from recipe_guard.runtime.failures import describe
from recipe_guard.scoring.alignment import align
from recipe_guard.scoring.coverage import Coverage
from recipe_guard.scoring.error_rates import ErrorRate, score

_LONGEST_SECONDS = 60  # sherpa-onnx encodes an utterance whole, in memory that grows with the square of its length


class DecodedTwice:
    def __init__(
        self, data: DataDir, split: str, model: TrainedModel, sherpas: Mapping[Variant, SherpaProcess]
    ) -> None:
        self.data, self.split, self._coverage = data, split, Coverage.of_prepared(data, split)
        self.seconds: dict[str, float] = {}  # of each utterance that was compared
        self.left_out: dict[str, str] = {}  # why each of the others was not
        self._decoder = Decoder(model, SearchOptions())
        self._by_checkpoint: dict[str, dict[str, str]] = defaultdict(dict)  # by head and id
        self._by_sherpa: dict[Variant, dict[str, tuple[str, float]]] = defaultdict(dict)  # with the seconds it took
        # A cut that was mixed, or that came from a shard, knows its audio only as it was imported.
        manifests = (read_jsonl(data.prepared(path)) for path in (data.imported_cuts(split), data.cuts(split)))
        with_audio, with_features = ({cut["id"]: cut for cut in cuts} for cuts in manifests)
        for name in progress(self._coverage.texts, f"{split}, sherpa-onnx", len(self._coverage.texts)):
            try:
                self._decode_features(_cut(with_features, name))
                samples = self._read_audio(_cut(with_audio, name), with_features[name]["duration"])
            except Exception as error:  # each of lhotse's storage backends has errors of its own
                why = error.detail if isinstance(error, Unusable) else f"cannot be decoded ({describe(error)})."
                self.left_out[name] = why
                continue
            for variant, process in sherpas.items():
                self._by_sherpa[variant][name] = process.transcribe(samples, name)

    def score(self, head: str, leaks: Sequence[str], leaks_checked: bool) -> Json:
        """The checkpoint's on the whole set, as in score.json."""
        self._coverage.leaks = list(leaks)
        return self._coverage.score(self._by_checkpoint[head], None, {"leaks_checked": leaks_checked})

    def comparison(self, variant: Variant) -> Comparison:
        references = {name: self._coverage.texts[name] for name in self.seconds}
        own = {name: self._by_checkpoint[variant.head][name] for name in self.seconds}
        heard = {name: text for name, (text, _) in self._by_sherpa[variant].items()}
        checkpoint, exported = (ErrorRate.of(score(align(references, texts, {}))) for texts in (own, heard))
        against_own = align(own, heard, {}, checkpoint.metric)
        changes, differing = ErrorRate.of(score(against_own)), [each.id for each in against_own if each.errors]
        return Comparison(
            split=self.split,
            head=variant.head,
            precision=variant.precision,
            metric=checkpoint.metric,
            utterances=len(references),
            equal=len(references) - len(differing),
            checkpoint_error_rate=checkpoint.percent,
            sherpa_onnx_error_rate=exported.percent,
            checkpoint_units=changes.counts.ref_units,
            changed=changes.percent,
            audio_seconds=round(sum(self.seconds.values()), 3),
            sherpa_onnx_seconds=round(sum(seconds for _, seconds in self._by_sherpa[variant].values()), 6),
            differing=[Difference(name, references[name], own[name], heard[name]) for name in differing],
        )

    def _decode_features(self, cut: Json) -> None:
        """Alone, as sherpa-onnx gets it: a Zipformer's output depends a little on the padding of its batch."""
        decoder = self._decoder
        encoded = decoder.encode([decoder.model.front_end.of_cut(build_cut(cut))])
        for method in decoder.methods(()):
            self._by_checkpoint[METHODS[method]][cut["id"]] = decoder.search(encoded, method, ())[0].text

    def _read_audio(self, cut: Json, seconds: float) -> Samples:
        if seconds > _LONGEST_SECONDS:
            raise Unusable("too_long", f"lasts {seconds:.0f} s, and the limit is {_LONGEST_SECONDS} s.")
        with open_cut(cut) as waveform:
            samples = waveform.read(0, waveform.samples)
        self.seconds[cut["id"]] = waveform.seconds
        return samples


def _cut(cuts: Mapping[str, Json], name: str) -> Json:
    if name not in cuts:
        raise Unusable("lost", "was lost in preparation.")
    return cuts[name]
