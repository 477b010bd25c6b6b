"""InvReg: face recognition that is regularised to be invariant across learned groups of identities."""
