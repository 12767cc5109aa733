"""A pretend cuda:0 that computes on the CPU, refuses mixed devices, and notes each wait for the device.

It changes torch for good, so it needs a process of its own. It rehearses longtail's own CUDA branches, and says
nothing of real kernels, streams, cuDNN, Inductor, NCCL or DeepSpeed.
"""
