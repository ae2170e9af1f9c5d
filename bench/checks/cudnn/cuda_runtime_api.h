// All that cuDNN's header needs of CUDA's runtime. The real file includes the compiler's headers,
// which no package of PyTorch's brings.
#pragma once

#include <cuda.h>

typedef CUstream cudaStream_t;
typedef CUgraph cudaGraph_t;
