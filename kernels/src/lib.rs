//! Devices and the fast CPU and CUDA code of brood.
