"""What both ends of the socket share: addresses, options, limits, errors and framing."""
