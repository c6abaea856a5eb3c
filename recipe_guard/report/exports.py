"""The export in `EXP/export`, the last one that failed, and whether each still describes the model and its files."""

from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.files import file_digest
from recipe_guard.deploy.export.record import FAILED_FOLDER, RECORD_FILE, USUAL_FOLDER, ExportRecord
from recipe_guard.report.damage import DamagedFiles


@dataclass(frozen=True)
class Export:
    folder: Path
    record: ExportRecord
    headlines: list[str]
    why_stale: str

    @property
    def cautions(self) -> list[str]:
        if self.record.status == "failed":
            return [] if self.why_stale else [f"The last export failed. {self.record.problems[0]}"]
        return [f"The export is out of date. {self.why_stale}"] if self.why_stale else list(self.record.cautions())


def read_exports(exp_dir: Path, trained_until: float, damage: DamagedFiles) -> list[Export]:
    """The later one first."""
    exports = []
    for folder in (exp_dir / USUAL_FOLDER / FAILED_FOLDER, exp_dir / USUAL_FOLDER):
        if (folder / RECORD_FILE).exists():
            with damage.reading(folder / RECORD_FILE):
                record = ExportRecord.read(folder)
                headlines = [comparison.headline for comparison in record.comparisons]
                exports.append(Export(folder, record, headlines, _why_stale(folder, record, trained_until)))
    return exports


def _why_stale(folder: Path, record: ExportRecord, trained_until: float) -> str:
    if (folder / RECORD_FILE).stat().st_mtime < trained_until:
        return "The model has been trained further, or afresh, since it was written."
    for name, described in record.files.items():
        if not (folder / name).exists() or file_digest(folder / name) != described["digest"]:
            return f"{name} has been changed or removed since it was compared."
    return ""
