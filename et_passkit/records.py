"""The records that a `Report` holds, at the address that they had in release 0.1."""

from et_passkit.reporting.records import Cost, Hunk, Location, NodeView, PassRecord, Remark, Verdict

__all__ = ["Cost", "Hunk", "Location", "NodeView", "PassRecord", "Remark", "Verdict"]
