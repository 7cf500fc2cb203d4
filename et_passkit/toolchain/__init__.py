"""What the host needs from a vendor's compiler stack."""
