"""What the host needs from a vendor's compiler stack."""

from et_passkit.toolchain.auditing import Auditor
from et_passkit.toolchain.base import Estimate, OperatorCost, Toolchain
from et_passkit.toolchain.seams import Seams

__all__ = ["Auditor", "Estimate", "OperatorCost", "Seams", "Toolchain"]
