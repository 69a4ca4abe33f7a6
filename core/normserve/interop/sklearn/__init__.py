"""Converts fitted scikit-learn objects to normalizers, without importing scikit-learn."""
