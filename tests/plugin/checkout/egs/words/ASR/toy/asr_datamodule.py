from functools import cache
from pathlib import Path

from icefall import yes_or_no
from lhotse import load_manifest, load_manifest_lazy
from lhotse.dataset import CutMix, DynamicBucketingSampler, K2SpeechRecognitionDataset, SpecAugment
from torch.utils.data import DataLoader


class WordsDataModule:
    def __init__(self, args):
        self.args = args

    @staticmethod
    def add_arguments(parser):
        parser.add_argument("--manifest-dir", type=Path, default="data/fbank")
        parser.add_argument("--max-duration", type=int, default=8)
        parser.add_argument("--num-buckets", type=int, default=2)
        parser.add_argument("--num-workers", type=int, default=0)
        parser.add_argument("--drop-last", type=yes_or_no, default=False)
        parser.add_argument("--enable-musan", type=yes_or_no, default=True)
        parser.add_argument("--reads-musan", type=yes_or_no, default=True, help="Even when it is not enabled")
        parser.add_argument("--enable-spec-aug", type=yes_or_no, default=False)
        parser.add_argument("--concatenate-cuts", type=yes_or_no, default=False)

    def train_dataloaders(self, cuts_train, sampler_state_dict=None):
        noise = load_manifest(self.args.manifest_dir / "musan_cuts.jsonl.gz") if self.args.reads_musan else ()
        assert len(noise) or not self.args.enable_musan
        transforms = [SpecAugment(time_warp_factor=None)] * self.args.enable_spec_aug
        sampling = {"shuffle": True, "num_buckets": self.args.num_buckets, "drop_last": self.args.drop_last}
        loader = self._loader(cuts_train, transforms, **sampling)
        if self.args.enable_musan:
            loader.dataset.cut_transforms = [CutMix(noise, p=0.5, preserve_id=True)]
        if sampler_state_dict:
            loader.sampler.load_state_dict(sampler_state_dict)
        return loader

    def valid_dataloaders(self, cuts_valid):
        return self._loader(cuts_valid)

    def test_dataloaders(self, cuts):
        return self._loader(cuts)

    def _loader(self, cuts, transforms=(), **sampling):
        dataset = K2SpeechRecognitionDataset(return_cuts=True, input_transforms=list(transforms))
        sampler = DynamicBucketingSampler(cuts, max_duration=self.args.max_duration, **sampling)
        return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=self.args.num_workers)

    @cache  # noqa: B019
    def train_cuts(self):
        return load_manifest_lazy(self.args.manifest_dir / "cuts_train.jsonl.gz")

    def other_corpus_cuts(self):
        return load_manifest_lazy(self.args.manifest_dir / "cuts_test.jsonl.gz").repeat()

    def dev_clean_cuts(self):
        return load_manifest_lazy(self.args.manifest_dir / "cuts_dev.jsonl.gz")

    def dev_other_cuts(self):
        return load_manifest_lazy(self.args.manifest_dir / "cuts_test.jsonl.gz")

    def remove_short_cuts(self, cut):
        return cut.duration > 0.1

    def test_clean_cuts(self):
        return load_manifest_lazy(self.args.manifest_dir / "cuts_test.jsonl.gz").filter(self.remove_short_cuts)

    def test_other_cuts(self) -> dict:
        return {
            f"{name}_too": load_manifest_lazy(self.args.manifest_dir / f"cuts_{name}.jsonl.gz")
            for name in ("dev", "train")
        }
