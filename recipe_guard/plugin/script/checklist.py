"""Which guards attached to a script, and why the others did not."""

from dataclasses import dataclass, field


@dataclass
class Checklist:
    heading: str
    attached: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    def add(self, guard: str, is_attached: bool = True, otherwise: str = "") -> None:
        if is_attached:
            self.attached.append(guard)
        else:
            self.missing[guard] = otherwise

    def __str__(self) -> str:
        attached = [f"  attached: {guard}" for guard in self.attached]
        missing = [f"  NOT attached: {guard}, because {reason}" for guard, reason in self.missing.items()]
        return "\n".join([self.heading, *attached, *missing])
