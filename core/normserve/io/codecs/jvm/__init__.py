"""The array formats of ND4J and jblas, and the Java streams that they are written in."""
