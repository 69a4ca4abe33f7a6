"""The peer servers that normserve is compared with."""
