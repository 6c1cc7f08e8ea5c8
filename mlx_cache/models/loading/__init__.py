"""Loading models, and the BLAS that they run on."""
