"""Resolves refs to cached normalizers, and runs apply and revert. Independent of HTTP."""
