"""Why a model cannot be imported: every reason, in one message."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.errors import SpecError

SHAPED_BY_DATA = "its shape depends on the data"
#: Side branches can make a cut of hundreds of tensors. The earliest are those that matter.
_MOST_HINTED = 12


@dataclass(frozen=True)
class Finding:
    """One reason that a model cannot be imported."""

    subject: str
    cause: str
    node: str = ""
    #: None if it stands whatever the inputs are. Otherwise, those whose values would settle it.
    wanted: frozenset[str] | None = None


def require_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for text that it cannot decode."""
    for name in names:
        if isinstance(name, bytes):
            raise SpecError(f"the name {name!r} is not UTF-8")


class UnsupportedError(SpecError):
    def __init__(self, findings: Sequence[Finding], cut: Sequence[str] = ()) -> None:
        """`cut` names the last tensors that can be computed."""
        nodes: dict[str, list[str]] = defaultdict(list)
        for finding in dict.fromkeys(findings):
            nodes[f"{finding.subject}: {finding.cause}"] += [repr(finding.node)] * bool(finding.node)
        lines = [
            f"{text} (node{'s' * (len(names) > 1)} {', '.join(names)})" if names else text
            for text, names in nodes.items()
        ]
        if cut and any(each.cause == SHAPED_BY_DATA or each.wanted for each in findings):
            names = ",".join(cut[:_MOST_HINTED])
            quoted = shlex.quote(names) if names.isprintable() else repr(names)
            lines.append(f"to run what comes before, cut the model there: dynfuse import --outputs {quoted}")
            if len(cut) > _MOST_HINTED:
                lines.append(f"later nodes also read {len(cut) - _MOST_HINTED} more that can be computed")
        super().__init__("\n  ".join(["the model cannot be imported:", *lines]))
        self.findings = findings
