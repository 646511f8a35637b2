"""mlpot inside other programs, and their models inside mlpot."""
