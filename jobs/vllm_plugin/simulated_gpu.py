"""Tells vLLM that its platform is CUDA. It would ask NVML, which the simulated GPU lacks."""


def platform() -> str:
    return "vllm.platforms.cuda.CudaPlatform"
