// Package launched tests dscc as real launchers start it. The tests need Debian's two MPI libraries, Slurm
// and root, so they run only when given -launchers, as they are by .ci/checks/mpi.
package launched
