"""What the host needs from a vendor's compiler stack."""

from et_passkit.toolchain.auditing import Auditor
from et_passkit.toolchain.base import Estimate, OperatorCost, Toolchain

__all__ = ["Auditor", "Estimate", "OperatorCost", "Toolchain"]
