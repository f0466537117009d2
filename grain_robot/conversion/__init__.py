"""Any source to our ArrayRecord store, with local processes or Apache Beam."""
