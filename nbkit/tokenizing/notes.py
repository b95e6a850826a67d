"""What `tokenize` skipped, cut or guessed, gathered so that each kind makes one warning."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    """For each message, its count and its first case."""

    found: dict[str, tuple[int, str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # about the whole source, so with no count

    def add(self, message: str, case: object, count: int = 1) -> None:
        before, first = self.found.get(message, (0, str(case)))
        self.found[message] = (before + count, first)

    def lines(self) -> list[str]:
        return self.remarks + [
            f"{message}: {count:,}. The first is {first}" for message, (count, first) in self.found.items()
        ]
