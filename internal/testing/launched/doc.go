// Package launched tests dscc as real launchers start it. The tests need Debian's two MPI libraries, Slurm
// and root, so they are skipped unless given -launchers, as they are by .ci/checks/mpi.
package launched
