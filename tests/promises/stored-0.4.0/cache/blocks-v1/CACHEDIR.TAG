Signature: 8a477f597d28d172789f06886806bc55
# mlx-cache can compute all of this again.
