// Package nccl runs collectives on GPU memory, through NVIDIA's NCCL, which it loads at run time.
// All but [Beside] is built only with the cuda tag.
//
// A communicator shadows a [collective.Group] of the same ranks. The group carries what is in host memory,
// NCCL's own greeting included, and the communicator shares its fate.
//
// NCCL chooses the order of a sum, so its bits need not be those of collective/local. Nor need a NaN win a maximum.
package nccl
