"""Each protocol: its request becomes a ``Turn``, and events become its wire format. No I/O."""
