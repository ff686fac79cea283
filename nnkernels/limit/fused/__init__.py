"""The fused back end: a whole network as one loop nest, compiled by LLVM for this processor."""
