"""The HTTP interfaces: REST, the inference protocol, and their OpenAPI document."""
