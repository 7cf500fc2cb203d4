"""Our stored JSON formats: each names its kind and version, and is checked as it is read."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from et_passkit.contracts.errors import PasskitError

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """A later version only adds fields that have defaults, so one class reads every version."""

    kind: str
    version: int

    def dump(self, record: Any) -> str:
        import msgspec  # Only storing needs it, and planning must start quickly.

        fields = msgspec.to_builtins(record)
        return json.dumps({"format": self.kind, "version": self.version, **fields}, indent=1)

    def load(self, text: str | bytes, cls: type[T], required: tuple[str, ...] = ()) -> T:
        """Refuses other files, later versions, and fields that are missing or of a wrong type."""
        import msgspec

        try:
            data = json.loads(text)
        except ValueError as error:
            raise PasskitError(f"This is not an {self.kind}: it is not JSON ({error}).") from error
        if not isinstance(data, dict) or data.get("format") != self.kind:
            raise PasskitError(f'This is not an {self.kind}: it lacks "format": "{self.kind}".')
        if data.get("version") not in range(1, self.version + 1):
            raise PasskitError(
                f"This {self.kind} has version {data.get('version')!r}, and this release reads up "
                f"to {self.version}. Upgrade et-passkit."
            )
        try:
            if missing := [key for key in required if key not in data]:
                raise msgspec.ValidationError(f"it lacks {', '.join(missing)}")
            return msgspec.convert(data, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise PasskitError(f"This {self.kind} is damaged: {error}. Write it again.") from error
