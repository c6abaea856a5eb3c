import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    ctc,
    deploy,
    gpu,
    guards,
    intake,
    language_models,
    loss,
    manifests,
    report,
    scoring,
    shar,
    sources,
    step,
    streaming,
    suspects,
    watching,
)

BENCHMARKS = {
    "intake": intake.beside_lhotse,
    "long-recording": intake.long_recording,
    "nemo": sources.nemo_beside_kaldi,
    "parquet": sources.parquet_memory,
    "check": manifests.check,
    "worst-batches": manifests.worst_batches,
    "guards": guards.overhead,
    "ranks": guards.lost_overlap,
    "watching": watching.cost,
    "ctc": ctc.large_vocabularies,
    "lm": language_models.beside_kaldi,
    "scoring": scoring.long_and_many,
    "compare": scoring.paired_bootstrap,
    "loss": loss.beside_k2,
    "zipformer-step": step.zipformer,
    "conformer-step": step.conformer,
    "gpu": gpu.zipformer,
    "shar": shar.streaming,
    "report": report.million_utterances,
    "suspects": suspects.swapped_transcripts,
    "transcribe": deploy.beside_sherpa,
    "word-times": deploy.word_times,
    "confidence": deploy.confidence,
    "hour": deploy.long_recordings,
    "segment": deploy.planted_faults,
    "stream": streaming.an_hour,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default, all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for line in BENCHMARKS[name](Path(folder)):
                print(f"{name}: {line}", flush=True)
