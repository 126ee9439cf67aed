// The embedded kernels, as one unit with no system headers. `build` turns it into kernels.ptx.
//
// A launch takes a table of jobs, each with its own run of blocks. Blocks never wait for each
// other, and share only integer atomics, so results don't depend on their timing.
// Each job's struct has a twin in the file of the same name in ../lower.

#include "block.cu"
#include "convert.cu"
#include "digits.cu"
#include "dither.cu"
#include "scalar.cu"
#include "scan.cu"
#include "slabs.cu"
#include "table.cu"
#include "tensor.cu"
#include "tile.cu"

#include "bits.cu"
#include "checksum.cu"
#include "indexing.cu"
#include "random.cu"
#include "selection.cu"
#include "settle.cu"
#include "transforms.cu"

#include "orthonormalize.cu"

#include "cholesky.cu"
#include "panels.cu"

#include "matmul.cu"
#include "reduce.cu"

#include "elementwise.cu"
#include "pass.cu"
