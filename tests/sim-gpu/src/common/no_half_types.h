// Include before the headers of cuBLAS and NCCL. It keeps out the small floating-point types'
// headers, which need CCCL (absent from the wheels). The APIs only pass pointers to those types.
#pragma once
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#define __CUDA_FP4_H__
struct __half;
struct __nv_bfloat16;
