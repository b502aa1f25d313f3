"""Private: arithmetic on LLVM vectors. The formulas and formats mirror the headers of csrc/math/."""
