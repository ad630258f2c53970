"""The finite-class kernel: for each target f′, the member of F nearest to T f′."""
