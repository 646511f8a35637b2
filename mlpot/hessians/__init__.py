"""Second derivatives of any potential, term by term."""
